"""Looks up the functions that the command line has named in the user's file."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from gpud._sizing import samples
from gpud._sizing.plan import LOSSES, NamedData, Plan, spelled
from gpud._system.datagrams import Fd
from gpud._system.errors import Error, InvalidRequest
from gpud._training import keywords
from gpud._training.choices import OPTIMIZERS
from gpud._training.source import Source
from gpud._wire import faults
from gpud._wire.job import File


@contextlib.contextmanager
def resolved(plan: Plan) -> Iterator[Plan]:
    """Yields the plan with functions for names. A file's errors are told without a traceback."""
    if plan.source is None:
        yield plan
        return
    try:
        yield _resolve(plan, plan.source)
    except Error:
        raise
    except Exception as error:
        hint = "check the model's code, and that --shape and --dtype suit it"
        raise InvalidRequest(faults.explain(error), hint) from None


def _resolve(plan: Plan, path: str) -> Plan:
    # As `python model.py` would, so that the source can import its neighbours.
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    source = Source.read(File(path, Fd(os.open(path, os.O_RDONLY))))

    def function(name: Any, flag: str, built_in: Collection[str] = ()) -> Any:
        if name is None or (spelled(name) in built_in and not source.defines(name)):
            return name
        others = f", or one of {', '.join(built_in)}" if built_in else ""
        return source.function(name, f"give {flag} a function in the source{others}")

    sample, factory = plan.sample, function(plan.factory, "--model")
    if plan.args:
        args = keywords.read(factory, plan.args, f"{plan.factory}() in {path}")
        factory = functools.partial(factory, **args)
    if isinstance(sample, NamedData):
        plan = replace(plan, names=(sample.inputs, sample.targets) if sample.entry else None)
        sample, target = samples.read(sample, plan.train)
        plan = replace(plan, target=target)
    return replace(
        plan,
        factory=factory,
        sample=function(sample, "--sample")() if isinstance(sample, str) else sample,
        loss=function(plan.loss, "--loss", LOSSES),
        optimizer=function(plan.optimizer, "--optimizer", OPTIMIZERS),
        step=function(plan.step, "--step"),
    )
