"""The examples of typed training, with real pretrained models from Hugging Face."""

import importlib.util

import pytest
import real_examples

NEEDED = ("timm", "transformers", "pandas", "sklearn")


@pytest.mark.skipif(not all(map(importlib.util.find_spec, NEEDED)), reason=f"needs {NEEDED}")
@pytest.mark.slow
def test_the_examples_give_the_weights_of_plain_loops_on_cuda(tmp_path, is_simulated, monkeypatch):
    # On a GPU, transformers would download compiled kernels in place of torch's own.
    monkeypatch.setenv("USE_HUB_KERNELS", "NO")
    # A real GPU's kernels are not all deterministic, and Adam magnifies their rounding.
    tolerance = 0 if is_simulated else 0.02
    for name in ("images", "text"):
        assert "ready on cuda:0" in real_examples.run_commands(name, tmp_path, "cuda", tolerance)
