"""A small learner whose memory is looked into."""

import gpud
import torch
from workloads import MIB


def block(mib=1):
    return torch.ones(int(mib * MIB), dtype=torch.uint8)


class Trainer:
    def __init__(self):
        layers = torch.nn.Linear(256, 512), torch.nn.ReLU(), torch.nn.Linear(512, 4)
        self.model = torch.nn.Sequential(*layers)
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.history = []

    def loss(self, rows=64):
        return self.model(torch.randn(rows, 256)).square().mean()

    def step(self, rows=64):
        self.optimizer.zero_grad()
        self.loss(rows).backward()
        self.optimizer.step()


def quick_report(learn, **options):
    """Searching torch's own globals takes a second."""
    return gpud.memory(learn, libraries=False, **options)


def paths_by_size(report):
    return {each.nbytes: each.paths for each in report.tensors}
