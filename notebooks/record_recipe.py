"""Record the PyTorch run that 4_porting_a_recipe.ipynb follows, as recipe.npz.

pip install torch==2.13.0 scikit-learn
python notebooks/record_recipe.py
"""

from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits

EPOCHS, BATCHES, BATCH = 20, 25, 60


def main():
    torch.manual_seed(0)
    images, labels = load_digits(return_X_y=True)
    x, y = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)
    model = torch.nn.Sequential(torch.nn.Linear(64, 16), torch.nn.Tanh(), torch.nn.Linear(16, 10))

    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=EPOCHS * BATCHES)

    snapshots = {name: [p.detach().clone()] for name, p in model.named_parameters()}
    log = {"loss": [], "rate": [], "beta1": []}
    for epoch in range(EPOCHS):
        if epoch == EPOCHS // 2:
            state = optimizer.state_dict()["state"]
            halfway = {f"state/{i}/{k}": x.clone() for i in state for k, x in state[i].items()}
        for batch in torch.arange(BATCHES * BATCH).reshape(BATCHES, BATCH):
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(x[batch]), y[batch])
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            log["loss"].append(loss.item())
            log["rate"].append(optimizer.param_groups[0]["lr"])
            log["beta1"].append(optimizer.param_groups[0]["betas"][0])
            optimizer.step()
            scheduler.step()
        for name, p in model.named_parameters():
            snapshots[name].append(p.detach().clone())

    weights = {name: torch.stack(values).numpy() for name, values in snapshots.items()}
    path = Path(__file__).with_name("recipe.npz")
    np.savez_compressed(path, version=str(torch.__version__), **weights, **log, **halfway)


if __name__ == "__main__":
    main()
