"""Makes learners as the kernel does, since `on_demand` is no option of the Python API."""

import functools
from unittest import mock

import gpud
from gpud._client.launch import Launch


def unclaimed(*args, **options):
    start = functools.partialmethod(Launch._start, on_demand=True)
    with mock.patch.object(Launch, "_start", start):
        return gpud.learner(*args, **options)
