"""Real pretrained models are traced, and the estimate agrees with a real step."""

import sys

import cloudpickle
import gpud
import pytest
import timm
import torch
import transformers

cloudpickle.register_pickle_by_value(sys.modules[__name__])

IDS = torch.arange(1, 65)


def resnet():
    return timm.create_model("resnet18.a1_in1k", pretrained=True)


def t5():
    return transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")


@pytest.mark.parametrize(
    ("factory", "sample"),
    [
        (resnet, torch.zeros(3, 128, 128)),
        (t5, {"input_ids": IDS, "attention_mask": torch.ones_like(IDS), "labels": IDS}),
    ],
)
def test_a_pretrained_model_is_traced(factory, sample):
    def untraceable():
        def read(module, inputs):
            next(module.parameters()).flatten()[0].item()

        model = factory()
        model.register_forward_pre_hook(read)
        return model

    traced, measured = (gpud.estimate(each, sample, 8) for each in (factory, untraceable))
    assert (traced.method, measured.method) == ("traced", "measured")
    assert traced.peak_bytes == pytest.approx(measured.peak_bytes, rel=0.05)
    assert gpud.max_batch_size(factory, sample, at_most=2) == 2
