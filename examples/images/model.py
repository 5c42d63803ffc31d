"""A vision model that was trained on ImageNet, with a new last layer."""

import timm


def build(classes: int, name: str = "resnet18.a1_in1k"):
    return timm.create_model(name, pretrained=True, num_classes=classes)
