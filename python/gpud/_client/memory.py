"""Defines `gpud.memory` and `gpud.predict`. Only the worker imports the code that does the work."""

from __future__ import annotations

import contextlib
import os
import pickle
from collections.abc import Iterable
from typing import Any

from gpud._client import session
from gpud._client.api import NOTEBOOK, target_of
from gpud._client.learner import Learner
from gpud._client.parking import Parked
from gpud._memory.report import MemoryReport
from gpud._reclaim import methods
from gpud._remote.proxy import Proxy
from gpud._runtime import wishes
from gpud._system.arguments import count
from gpud._system.errors import DaemonError, InvalidRequest
from gpud._system.units import format_bytes

__all__ = ["MemoryReport", "memory", "predict"]


def memory(
    learner: Proxy = NOTEBOOK, *, top: int | None = None, libraries: bool = True
) -> MemoryReport:
    """What holds a learner's memory: its live storages, and the references that keep each alive.

    `top` limits `tensors` to the largest; the totals are of all. It waits for a running call, and
    runs none of the learner's code. `libraries=False` leaves out the globals of installed
    libraries, whose search takes most of the time. A parked learner stays parked, and this raises
    DaemonError.

    With no learner, in the gpud kernel, it reports on the notebook.
    """
    top = None if top is None else count("top", top, least=0)
    if learner is NOTEBOOK:
        return _of_the_notebook(top, bool(libraries))
    own, key = target_of(learner, "memory")
    # The daemon should measure a worker that is awake and has finished its calls.
    _call_unless_parked(own, key)
    facts = own.describe()
    pickled = _call_unless_parked(own, key, facts, top, bool(libraries))
    report: MemoryReport = pickle.loads(pickled)
    return report


def predict(
    learner: Proxy,
    data: object,
    batch_size: int | None = None,
    *,
    inputs: int | str | Iterable[str] | None = None,
) -> Any:
    """The outputs of a learner's model for `data`, joined on the CPU.

    `data` is a tensor or an array, a tuple or dict of them, a Dataset, a DataLoader, or a handle or
    proxy of one. The model runs in eval mode without autograd, and each batch's output leaves the
    device at once. Tuples and dicts of outputs keep their form.

    `batch_size` is 32 by default. A loader keeps its own batches, unless they are larger than a
    `batch_size` that is given.

    `inputs` says how many parts of a tuple the model gets, or which keys of a dict. It is needed
    where a part could be either a target or an optional argument, such as a mask.
    """
    own, key = target_of(learner, "predict")
    batch_size = None if batch_size is None else count("batch_size", batch_size)
    if isinstance(inputs, Iterable):
        inputs = (inputs,) if isinstance(inputs, str) else tuple(inputs)
    elif inputs is not None:
        inputs = count("inputs", inputs, hint='give a number, or keys such as ["x", "mask"]')
    return own.call("apply", key, _predict, (data, batch_size, inputs), {})


def _of_the_notebook(top: int | None, libraries: bool) -> MemoryReport:
    if wishes.current is None:
        raise methods.outside_the_kernel("gpud.memory()", "gpud.memory(learn)")
    from gpud._memory import questions, watch

    assert watch.current is not None
    facts = session.current().ask("info", id=os.environ["GPUD_KERNEL"])
    return questions.report(watch.current, facts, top, libraries)


def _call_unless_parked(learner: Learner, key: int, *question: object) -> Any:
    call: tuple[Any, ...] = ("apply", key, _ask, question, {})
    with contextlib.suppress(Parked):
        return learner.load(learner.call_unloaded(*call, wake=False))
    if learner.whereabouts != "parked":
        # Another client has brought it back.
        return learner.call(*call)
    held = format_bytes(learner.facts["parking"]["snapshot_bytes"])
    place = "disk" if (learner.facts.get("disk") or {}).get("offloaded") else "host memory"
    raise DaemonError(
        f"this learner is parked: it holds no device memory, and {held} of {place}",
        "use it to bring it back, and ask again",
    )


def _ask(_: object, *question: Any) -> bytes | None:
    from gpud._memory import questions, watch

    assert watch.current is not None
    watch.current.catch_up()
    watch.current.is_asking = True
    # As bytes, or each object in the report would be checked for whether it needs a proxy.
    return pickle.dumps(questions.report(watch.current, *question)) if question else None


def _predict(target: object, data: object, batch_size: int | None, inputs: Any = None) -> object:
    import sys

    if "torch" not in sys.modules:
        hint = "call a model of another kind through its own method, or with gpud.apply"
        raise InvalidRequest("gpud.predict runs torch models, and this learner has none", hint)
    from gpud._training import prediction

    return prediction.predict(target, data, batch_size, inputs)
