"""Records `Trainer` runs with the checkpoint that each wrote halfway.

Needs `pip install torch==2.13.0 transformers==5.27.1 accelerate schedulefree==1.4.1`.
"""

import json
import tempfile
from pathlib import Path

import problem
import safetensors.torch
import torch
import transformers
from record_torch_states import lists

STEPS = 8
OPTIMIZERS = ["adamw_torch", "adafactor", "schedule_free_adamw"]


class Model(torch.nn.Module):
    """Its gradient at step t is sin(t·(1 + i)) for the i-th element of each parameter."""

    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(3, 4), torch.nn.Linear(4, 2)
        self.step = 0

    def forward(self, x):
        self.step += 1
        waves = (torch.sin(self.step * torch.arange(1.0, 1 + p.numel())) for p in self.parameters())
        pairs = zip(self.parameters(), waves, strict=True)
        return {"loss": sum(p.ravel() @ wave for p, wave in pairs)}


def record(optimizer):
    torch.manual_seed(0)
    model = Model()
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            optim=optimizer,
            learning_rate=0.05,
            weight_decay=0.1,
            max_grad_norm=0,
            max_steps=STEPS,
            save_steps=STEPS // 2,
            per_device_train_batch_size=1,
            use_cpu=True,
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=[{"x": 0}] * STEPS)
        trainer.train()
        checkpoint = Path(folder, f"checkpoint-{STEPS // 2}")
        saved = torch.load(checkpoint / "optimizer.pt")
        halfway = safetensors.torch.load_file(checkpoint / "model.safetensors")
    run = {
        "optim": optimizer,
        "names": [name for name, _ in model.named_parameters()],
        "decayed": trainer.get_decay_parameter_names(model),
        "halfway": lists(halfway),
        "state": {index: lists(own) for index, own in saved["state"].items()},
        "param_groups": saved["param_groups"],
        "end": lists(model.state_dict()),
    }
    getattr(trainer.optimizer, "eval", lambda: None)()
    return run | {"evaluated": lists(model.state_dict())}


if __name__ == "__main__":
    lines = ",".join("\n" + json.dumps(record(x), separators=(",", ":")) for x in OPTIMIZERS)
    source = f"transformers {transformers.__version__} on torch {torch.__version__}"
    text = f'{{"source":"{source}",\n"runs":[{lines}]}}\n'
    (problem.RECORDINGS / "trainer_states.json").write_text(text)
