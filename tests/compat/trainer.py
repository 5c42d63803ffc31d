"""A learner whose next losses depend on all of its state. Tests run this text as `__main__`.

The golden files hold a copy, so make them again after changing it.
"""

import torch

steps = 0


class Trainer:
    def __init__(self, device="cpu"):
        # In double precision, two machines' rounding differs far less than any lost state would.
        layers = torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1)
        self.model = torch.nn.Sequential(*layers).double().to(device)
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.05)
        self.noise = torch.Generator().manual_seed(7)
        self.device = device

    def train(self, count):
        return [self._step() for _ in range(count)]

    def _step(self):
        global steps
        steps += 1
        inputs = torch.rand(16, 4, dtype=torch.float64).to(self.device)
        noise = torch.rand(16, 1, dtype=torch.float64, generator=self.noise).to(self.device)
        loss = (self.model(inputs) - inputs.sum(1, True) - noise / steps).square().mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.item()
