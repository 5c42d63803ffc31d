"""`memory=` and the other options of admission, in Python and in the worker."""

import datetime
import os

import gpud
import pytest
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
