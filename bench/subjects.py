"""What gpud, Ray and the floor each run in another process. All three import it there."""

import mmap
import os
import socket
from multiprocessing.connection import Connection
from typing import Any

import torch


def ones(nbytes: int, device: str = "cpu") -> torch.Tensor:
    return torch.ones(nbytes // 8, dtype=torch.int64, device=device)


class Small:
    """A module and an optimiser, and the calls that cost nothing but their transport."""

    def __init__(self) -> None:
        self.model = torch.nn.Linear(8, 2)
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.held: torch.Tensor | None = None

    def empty(self) -> None:
        pass

    def count(self, values: list[Any]) -> int:
        return len(values)

    def log(self, losses: list[float]) -> None:
        losses.append(0.5)

    def hold(self, nbytes: int) -> int:
        self.held = ones(nbytes)
        return os.getpid()

    def give(self) -> torch.Tensor | None:
        return self.held

    def read_ends(self, data: Any) -> int:
        return int(data[0]) + int(data[-1])

    def read_all(self, data: Any) -> int:
        return int(data.sum())

    def read_memfd(self, memfd: int, how: str) -> int:
        with open(memfd, "rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        return int(getattr(self, how)(torch.frombuffer(mapped, dtype=torch.int64)))


class Trainer:
    """A perceptron with two hidden layers, on one batch that stays on the device."""

    def __init__(self, device: str, width: int, ballast_bytes: int = 0) -> None:
        torch.manual_seed(0)
        linear, relu = torch.nn.Linear, torch.nn.ReLU
        layers = [linear(width, width), relu(), linear(width, width), relu(), linear(width, 10)]
        self.model = torch.nn.Sequential(*layers).to(device)
        # So slow a rate that the loss never reaches the denormal numbers, which cost more.
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=1e-7)
        self.inputs = torch.randn(64, width, device=device)
        self.labels = torch.randint(10, (64,), device=device)
        self.ballast = ones(ballast_bytes, device)

    def fit(self, steps: int) -> float:
        for _ in range(steps):
            loss = self._step(self.inputs)
        return loss.item()

    def step(self, inputs: torch.Tensor) -> float:
        """One step on a batch that comes from the host."""
        return self._step(inputs.to(self.inputs.device)).item()

    def _step(self, inputs: torch.Tensor) -> torch.Tensor:
        self.optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(self.model(inputs), self.labels)
        loss.backward()
        self.optimizer.step()
        return loss

    def weight_sum(self) -> float:
        return sum(each.sum().item() for each in self.model.parameters())


def serve(pipe: Connection, descriptors: socket.socket) -> None:
    """The floor's worker: methods by name over a pipe, with no isolation of any other kind."""
    subject = Small()
    while True:
        name, *arguments = pipe.recv()
        if name == "read_memfd":
            arguments.insert(0, socket.recv_fds(descriptors, 1, 1)[1][0])
        pipe.send(getattr(subject, name)(*arguments))
