"""`memory=` and the other options of admission, in Python and in the worker."""

import datetime
import os

import gpud
import pytest
from support import script
from workloads import Box


@pytest.mark.parametrize(
    "options",
    [
        {"memory": 0.5},
        {"memory": -1},
        {"memory": True},
        {"memory": "lots"},
        {"queue_timeout": -1},
        {"queue_timeout": float("nan")},
        {"exclusive": "yes"},
    ],
    ids=str,
)
def test_a_bad_admission_option_is_refused(no_torch, options):
    with pytest.raises(gpud.InvalidRequest, match="hint"):
        gpud.learner(Box, **options)


def test_every_way_to_start_a_worker_takes_a_limit(no_torch):
    import gpud.joblib
    import joblib

    options = {"memory": 1 << 30, "queue_timeout": datetime.timedelta(minutes=1)}
    limit = (os.getenv, "GPUD_MEMORY_LIMIT")
    found = [gpud.isolated(limit[0], **options)(limit[1])]
    found += gpud.isolated(limit[0], **options).map([limit[1]], progress=False)
    with joblib.parallel_config("gpud", n_jobs=1, **options):
        found += joblib.Parallel()([joblib.delayed(limit[0])(limit[1])])
    learn = gpud.learner(Box, **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPUD_MEMORY_LIMIT", "1")
        found.append(learn.run(*limit))
    assert found == [str(1 << 30)] * 4


#: What the cap uses of torch.cuda, on a stand-in GPU whose context takes 300 MiB.
STAND_IN_TORCH = """
import types, workloads
queued, fractions = [], {}
def mem_get_info(index):
    workloads.take_gpu(300 << 20, index)
    return 0, 16 << 30
def set_fraction(fraction, index):
    fractions[index] = fraction
cuda = types.SimpleNamespace(_lazy_call=queued.append, mem_get_info=mem_get_info)
cuda.set_per_process_memory_fraction = set_fraction
"""


def test_torchs_allocator_is_held_under_the_limit_less_the_context(gpus, standin, tmp_path):
    (tmp_path / "torch.py").write_text(STAND_IN_TORCH)
    gpus.serve()
    out = script(
        """
        @gpud.isolated(memory="4GiB", gpus=2)
        def initialise(nvml, fake):
            import ctypes
            ctypes.CDLL(nvml)
            sys.path.insert(0, fake)
            import torch
            assert not torch.fractions, "CUDA was initialised early"
            torch.queued.pop()()
            del sys.modules["torch"]
            return {index: share * 16 * 1024 for index, share in torch.fractions.items()}
        print(initialise(*sys.argv[1:]))
        """,
        standin["nvml"] / "libnvidia-ml.so.1",
        tmp_path,
    )
    assert out == f"{dict.fromkeys((0, 1), 4096.0 - 300 - 512)}\n"
