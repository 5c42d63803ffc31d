"""A sweep on a running Ray cluster. Ray places each trial, and gpud gives it a fresh worker."""

import os

import gpud
import ray
import torch
from torch import nn


@gpud.isolated
def trial(rate: float) -> tuple[float, str]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    inputs = torch.randn(256, 8, device=device)
    model = nn.Linear(8, 1, device=device)
    optimizer = torch.optim.SGD(model.parameters(), lr=rate)
    for _ in range(50):
        loss = nn.functional.mse_loss(model(inputs), inputs.sum(dim=1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item(), os.environ["GPUD_GPUS"] or "cpu"


# Ray ends a GPU task's process after each call, to free its memory. gpud has done that already, so
# max_calls=0 keeps the process, and with it the daemon that has imported torch.
@ray.remote(num_gpus=1, max_calls=0)
def run(rate: float) -> str:
    loss, device = trial(rate)
    node = ray.get_runtime_context().get_node_id()[:8]
    return f"rate {rate}: loss {loss:.4f} on {device} of node {node}; {trial.last_receipt}"


if __name__ == "__main__":
    ray.init(address="auto")
    print(*ray.get([run.remote(rate) for rate in (0.001, 0.003, 0.01, 0.03, 0.1, 0.3)]), sep="\n")
