"""An estimate is of the batch that was asked about, or is refused."""

import sys

import cloudpickle
import gpud
import pytest
import safetensors.torch
import torch
from torch import nn

cloudpickle.register_pickle_by_value(sys.modules[__name__])

MIB = 1 << 20


class Pairs(nn.Linear):
    """It cannot be traced, and only batches of over 100 need memory for all their pairs."""

    def __init__(self):
        super().__init__(8, 8)

    def forward(self, x):
        z = super().forward(x)
        self.norm = z.norm().item()
        return (z @ z.T).logsumexp(1) if len(x) > 100 else z


def contrast(model, batch):
    (batch @ batch.T).logsumexp(1)


def test_an_untraceable_model_is_measured_at_its_size_or_refused(capfd):
    found = gpud.estimate(Pairs, torch.ones(8), 2048)
    # The pairs take 16 MiB, and the backward pass of logsumexp has three more of that size.
    assert found.peak_bytes == pytest.approx(64 * MIB, rel=0.05)
    assert found.peak_bytes == found.fixed_bytes + 2048 * found.per_sample_bytes
    # Without gradients, the peak is inside the kernel, which has one copy of its own.
    found = gpud.estimate(Pairs, torch.ones(8), 2048, train=False)
    assert found.peak_bytes == pytest.approx(32 * MIB, rel=0.05)
    traced = gpud.estimate(nn.Identity, torch.ones(8), 2048, False, step=contrast)
    assert traced.method == "traced"
    assert traced.peak_bytes == pytest.approx(found.peak_bytes, rel=0.05)
    with pytest.raises(gpud.InvalidRequest, match="a real batch of 1048576 does not fit"):
        gpud.estimate(Pairs, torch.ones(8), 1 << 20)
    assert capfd.readouterr().err == ""


@pytest.mark.slow
def test_a_factory_that_reads_a_file_or_values_is_still_traced(tmp_path):
    def architecture():
        import timm

        return timm.create_model("test_resnet")

    def pretrained():
        model = architecture()
        model.load_state_dict(safetensors.torch.load_file(tmp_path / "weights"))
        return model

    def t5():
        import transformers

        sizes = {"num_layers": 1, "d_model": 16, "d_ff": 16, "num_heads": 1, "vocab_size": 32}
        config = transformers.T5Config(**sizes, decoder_start_token_id=0)
        return transformers.T5ForConditionalGeneration(config)

    def saved_t5():
        import transformers

        return transformers.T5ForConditionalGeneration.from_pretrained(tmp_path)

    def save():
        safetensors.torch.save_file(architecture().state_dict(), tmp_path / "weights")
        t5().save_pretrained(tmp_path)

    # Imported here, they are preloaded for every worker.
    pytest.importorskip("timm"), pytest.importorskip("transformers")
    gpud.isolated(save)()
    image, ids = torch.zeros(3, 32, 32), torch.ones(8, dtype=torch.int64)
    # No machine has the memory to measure a batch of this size.
    found = gpud.estimate(pretrained, image, 1 << 26)
    assert found.method == "traced"
    assert found.peak_bytes == gpud.estimate(architecture, image, 1 << 26).peak_bytes
    assert gpud.estimate(saved_t5, {"input_ids": ids, "labels": ids}, 1 << 26).method == "traced"


def test_the_sample_reaches_the_model_or_is_refused_and_frozen_parts_stay_so():
    class Masked(nn.Linear):
        def __init__(self):
            super().__init__(4, 4)
            self.norm = nn.BatchNorm1d(4).requires_grad_(False).eval()

        def forward(self, x, mask=None, *, seed, device, model):
            assert (mask is not None, len(seed), device[0], model[0]) == (True, len(x), "a", "b")
            return self.norm(super().forward(x))

    x = torch.ones(4)
    sample = {"x": x, "mask": x, "seed": 1, "device": "a", "model": "b"}
    # Batch norm in training mode would refuse one example.
    assert gpud.max_batch_size(Masked, sample, at_most=1) == 1

    class Optional(nn.Linear):
        def forward(self, x, mask=None):
            return super().forward(x)

    with pytest.raises(gpud.InvalidRequest, match="an input of the model or the loss's target"):
        gpud.estimate(Optional(4, 4), (x, x), loss="mse")
