import front_end
import pytest


@pytest.fixture
def start_kernel(tmp_path):
    """List a test's `serve` or `gpus` before it, so that the kernels end before their daemon."""
    with front_end.starter(tmp_path) as start:
        yield start


@pytest.fixture
def kernel(no_torch, start_kernel):
    return start_kernel()
