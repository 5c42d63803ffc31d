"""Images in a folder that has a folder for each class. A fifth of them are kept for validation."""

import torch
from torch.utils.data import random_split
from torchvision import datasets, transforms

IMAGENET = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])


def train(folder: str, size: int = 224):
    return split(images(folder, size, transforms.RandomAffine(10, translate=(0.1, 0.1))))[0]


def valid(folder: str, size: int = 224):
    return split(images(folder, size))[1]


def every(folder: str, size: int = 224):
    """All of them, ordered by their folders' names and then by their own."""
    return images(folder, size)


def images(folder, size, *augmentations):
    steps = [transforms.Resize((size, size)), *augmentations, transforms.ToTensor(), IMAGENET]
    return datasets.ImageFolder(folder, transforms.Compose(steps))


def split(examples):
    return random_split(examples, [0.8, 0.2], torch.Generator().manual_seed(0))
