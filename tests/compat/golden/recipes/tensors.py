"""Parks a learner with each of torch's and numpy's objects that a snapshot treats specially."""

import gpud
import numpy as np
import torch


def make():
    weight = torch.nn.Parameter(torch.arange(6.0).reshape(2, 3))
    weight.grad = torch.ones(2, 3)
    weight.register_hook(lambda gradient: gradient * 10)
    generator = torch.Generator().manual_seed(3)
    torch.rand(5, generator=generator)
    data = torch.utils.data.TensorDataset(torch.arange(4))
    loader = torch.utils.data.DataLoader(data, 2, num_workers=1, persistent_workers=True)
    list(loader)
    array = np.arange(2000)
    return {
        "weight": weight,
        "transposed": weight.T,
        "result": weight * 2,
        "storage": weight.untyped_storage(),
        "typed_storage": torch.tensor([1, 2], dtype=torch.int16)._typed_storage(),
        "sparse": torch.eye(2).to_sparse(),
        "device": torch.device("cpu"),
        "generator": generator,
        "loader": loader,
        "array": array,
        "every_other": array[::2],
    }


gpud.learner(make, name="tensors", keep=True).purge()
