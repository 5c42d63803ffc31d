"""The row on typed training: `gpud train` on a DataLoader, beside the loop that it stands for."""

import json
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import procs
import torch
import typed_subject
from figures import Line, at_least, timed, within
from gpud._client.binary import find_binary
from rig import Rig

_SOURCE = typed_subject.__file__
#: So slow a rate that the loss never reaches the denormal numbers, which cost more.
_RATE = 1e-7


def _gpud(*arguments: object) -> Any:
    """The last JSON value that the command prints."""
    text = subprocess.check_output([find_binary(), *map(str, arguments), "--json"], text=True)
    return json.loads(text.splitlines()[-1] if arguments[0] == "train" else text)


def _create() -> int:
    flags = "--device", "cpu", "--lr", _RATE, "--replace"
    return int(_gpud("create", "typed", "--model", _SOURCE, *flags)["pid"])


def _train(steps: int) -> float:
    """The seconds from the first step's beginning to the last one's end."""
    last = _gpud("train", "typed", "--data", _SOURCE, "--data-arg", f"steps={steps}")
    return float(last["seconds"])


def training(rig: Rig) -> Iterator[Line]:
    """`gpud train` on a DataLoader of 64 by 64 images, from its first step to its last.

    The model is a small convolutional network with Adam. The second line is the worker's peak
    resident memory at ten times the data.
    """
    model, steps = typed_subject.build(), rig.choose(30, 2)
    optimizer = torch.optim.Adam(model.parameters(), _RATE)

    def plain(steps: int) -> None:
        for inputs, labels in typed_subject.data(steps):
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(inputs), labels)
            loss.backward()
            optimizer.step()
            loss.item()

    def speed(column: str) -> float:
        return float(steps / (_train(steps) if column == "gpud" else timed(plain, steps)[0]))

    def peak(column: str) -> float:
        status = Path(f"/proc/{_create()}/status")
        _train(steps * (10 if column == "gpud" else 1))
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024 / procs.MIB

    _create()
    try:
        speed("gpud"), speed("base")
        samples = rig.compare(21, speed, "gpud base")
        label = "Typed training from a DataLoader"
        yield Line(label, samples, [at_least(0.98)], "a plain loop", "steps/s")
        sizes = f"{10 * steps * typed_subject.BATCH:,} against {steps * typed_subject.BATCH:,}"
        label = f"Peak memory of typed training, with {sizes} images"
        yield Line(label, rig.compare(3, peak, "gpud base"), [within(1.1)], "", "MiB", "Growth")
    finally:
        _gpud("destroy", "typed")
