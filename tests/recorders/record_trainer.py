"""Records the `Trainer` run that docs/huggingface.md ports.

Needs `pip install torch==2.13.0 transformers==5.27.1 accelerate`.
"""

import json
import tempfile

import problem
import torch
import transformers

VOCABULARY, WIDTH, EXAMPLES, LENGTH = 7, 8, 19, 5
IGNORED = -100


class Model(torch.nn.Module):
    """Like transformers' language models, it divides by the number of labels in the window."""

    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(VOCABULARY, WIDTH)
        self.norm = torch.nn.LayerNorm(WIDTH)
        self.head = torch.nn.Linear(WIDTH, VOCABULARY)
        self.batches = []

    def forward(self, input_ids, labels, **kwargs):
        self.batches.append({"input_ids": input_ids.tolist(), "labels": labels.tolist()})
        logits = self.head(self.norm(self.embed(input_ids)))
        total = torch.nn.functional.cross_entropy(logits.mT, labels, reduction="sum")
        return {"loss": total / kwargs["num_items_in_batch"]}

    def weights(self):
        return {
            "embed": {"embedding": self.embed.weight.tolist()},
            "norm": {"scale": self.norm.weight.tolist(), "bias": self.norm.bias.tolist()},
            "head": {"kernel": self.head.weight.T.tolist(), "bias": self.head.bias.tolist()},
        }


def example():
    ids = torch.randint(VOCABULARY, (LENGTH,))
    padding = torch.arange(LENGTH) > torch.randint(LENGTH, ())
    return {"input_ids": ids, "labels": torch.where(padding, IGNORED, (3 * ids + 1) % VOCABULARY)}


if __name__ == "__main__":
    torch.manual_seed(0)
    model, data = Model(), [example() for _ in range(EXAMPLES)]
    start = model.weights()
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            learning_rate=0.05,
            weight_decay=0.1,
            warmup_steps=2,
            max_grad_norm=1.0,
            gradient_accumulation_steps=4,
            num_train_epochs=3,
            per_device_train_batch_size=2,
            logging_steps=1,
            save_strategy="no",
            use_cpu=True,
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=data)
        trainer.train()
    log = [entry for entry in trainer.state.log_history if "grad_norm" in entry]
    each = len(model.batches) // 3
    recording = {
        "source": f"transformers {transformers.__version__} on torch {torch.__version__}",
        "start": start,
        "epochs": [model.batches[i : i + each] for i in range(0, 3 * each, each)],
        "grad_norms": [entry["grad_norm"] for entry in log],
        "rates": [entry["learning_rate"] for entry in log],
        "end": model.weights(),
    }
    lines = (f'"{k}":{json.dumps(v, separators=(",", ":"))}' for k, v in recording.items())
    (problem.RECORDINGS / "trainer.json").write_text("{" + ",\n".join(lines) + "}\n")
