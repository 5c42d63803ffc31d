"""One element of a Slurm array: a sweep of learning rates, with a fresh worker for each."""

import os

import gpud
import torch
from torch import nn


@gpud.isolated
def trial(rate: float) -> tuple[float, str]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(int(os.environ.get("SLURM_ARRAY_TASK_ID", 0)))
    inputs = torch.randn(256, 8, device=device)
    model = nn.Linear(8, 1, device=device)
    optimizer = torch.optim.SGD(model.parameters(), lr=rate)
    for _ in range(50):
        loss = nn.functional.mse_loss(model(inputs), inputs.sum(dim=1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item(), os.environ["GPUD_GPUS"] or "cpu"


if __name__ == "__main__":
    rates = [0.001, 0.01, 0.1]
    # As many run at once as the job has GPUs.
    for rate, (loss, device) in zip(rates, trial.map(rates, progress=False), strict=True):
        print(f"rate {rate}: loss {loss:.4f} on {device}")
