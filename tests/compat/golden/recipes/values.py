"""Shares a value for each group of names that `gpud.share` can write."""

import importlib
import subprocess

import gpud
import gpud.joblib
import numpy as np
import torch
from gpud._client.binary import find_binary


def save(name, value):
    with gpud.share(value) as handle:
        subprocess.run([find_binary(), "get", handle.id, "-o", f"value-{name}"], check=True)


class Tagged(torch.Tensor):
    pass


class Labelled(np.ndarray):
    pass


weight = torch.nn.Parameter(torch.arange(6.0).reshape(2, 3))
weight.grad = torch.ones(2, 3)
tagged, labelled = torch.ones(2).as_subclass(Tagged), np.arange(3).view(Labelled)
tagged.tag, labelled.label = "tag", "label"
tensors = {
    "weight": weight,
    "row": weight.detach()[1],
    "tagged": tagged,
    "storage": torch.tensor([1, 2], dtype=torch.int16)._typed_storage(),
    "mkldnn": torch.eye(2).to_mkldnn(),
    "sparse": torch.eye(2).to_sparse(),
    # These two are large enough to be stored beside the pickle.
    "long": torch.arange(2000),
    "transposed": np.arange(2000).reshape(40, 50).T,
    "broadcast": np.broadcast_to(np.arange(3), (2, 3)),
    "labelled": labelled,
}
save("tensors", tensors)

FACTOR = 3


class Scaler:
    def scale(self, number):
        return number * FACTOR


class Failed(ValueError):
    def __init__(self, step, why):
        super().__init__(f"step {step}: {why}")
        self.step = step


@gpud.isolated(seed=5)
def draw():
    return importlib.import_module("random").random()


double = importlib.import_module("importable").double
save("code", {"scaler": Scaler(), "error": Failed(4, "nan"), "draw": draw, "double": double})

inner = gpud.share("inner")
save("handle", {"inner": inner})

public = {name: getattr(gpud, name) for name in (*gpud.__all__, "Warning") if name != "__version__"}
save("api", public | {"Handle.get": gpud.Handle.get, "joblib.Backend": gpud.joblib.Backend})

learn = gpud.learner(lambda: {"weights": np.ones(1 << 17)}, name="reported")
learn.purge()
try:
    gpud.apply(learn, lambda own: own["missing"])
except KeyError as error:
    traceback = error.__cause__
records = {
    "traceback": traceback,
    "memory": gpud.memory(learn, top=1),
    "status": gpud.status(),
    "wait": gpud.Wait(1, "it needs 2 GiB"),
    "unmanaged": gpud.UnmanagedProcess(7, 1024, "trainer", 1000),
    "estimate": gpud.Estimate(2, 3072, 1024, 1024, 512, 2048, "cpu", "traced", None),
}
try:
    gpud.apply(learn, lambda _: importlib.import_module("os")._exit(3))
except gpud.WorkerDied as error:
    records["died"] = error
save("records", records)
