"""Parks fastai's data loaders in a worker that has hidden its GPUs, which marks them to move."""

import gpud


def make():
    gpud.hide_gpus()
    from fastai.data.core import DataLoaders
    from fastai.data.load import DataLoader

    return {"loaders": DataLoaders(DataLoader([0, 1, 2, 3], bs=2))}


gpud.learner(make, name="fastai", keep=True).purge()
