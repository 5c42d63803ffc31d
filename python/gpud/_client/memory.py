"""`gpud.memory` and `gpud.predict`. What they send to the worker is imported only there."""

from __future__ import annotations

import contextlib
import pickle
from typing import Any

from gpud._client.api import _state
from gpud._client.parking import Parked
from gpud._client.proxy import Proxy, State
from gpud._errors import DaemonError, InvalidRequest
from gpud._memory.arguments import count
from gpud._memory.report import MemoryReport
from gpud._units import format_bytes

__all__ = ["MemoryReport", "memory", "predict"]


def memory(learner: Proxy, *, top: int | None = None, libraries: bool = True) -> MemoryReport:
    """What holds a learner's memory: its live storages, and the references that keep each alive.

    `top` limits `tensors` to the largest; the totals are of all. It waits for a running call, and
    runs none of the learner's code. `libraries=False` leaves out the globals of installed
    libraries, whose search takes most of the time. A parked learner stays parked, and this raises
    DaemonError.
    """
    state = _state(learner, "memory")
    top = None if top is None else count("top", top, least=0)
    # The daemon should measure a worker that is awake and has finished its calls.
    _call_unless_parked(state)
    facts = state.learner.describe()
    pickled = _call_unless_parked(state, facts, top, bool(libraries))
    report: MemoryReport = pickle.loads(pickled)
    return report


def predict(learner: Proxy, data: object, batch_size: int | None = None) -> Any:
    """The outputs of a learner's model for `data`, joined on the CPU.

    `data` is a tensor or an array, a tuple or dict of them, a Dataset, a DataLoader, or a handle or
    proxy of one. The model runs in eval mode without autograd, and each batch's output leaves the
    device at once. Tuples and dicts of outputs keep their form.

    `batch_size` is 32 by default. A loader keeps its own batches, unless they are larger than a
    `batch_size` that is given.
    """
    state = _state(learner, "predict")
    batch_size = None if batch_size is None else count("batch_size", batch_size)
    return state.learner.call("apply", state.key, _predict, (data, batch_size), {})


def _call_unless_parked(state: State, *question: object) -> Any:
    learner = state.learner
    call: tuple[Any, ...] = ("apply", state.key, _ask, question, {})
    with contextlib.suppress(Parked):
        return learner.load(learner.call_unloaded(*call, wake=False))
    if learner.whereabouts != "parked":
        # Another client has brought it back.
        return learner.call(*call)
    held = format_bytes(learner.facts["parking"]["snapshot_bytes"])
    raise DaemonError(
        f"this learner is parked: it holds no device memory, and {held} of host memory",
        "use it to bring it back, and ask again",
    )


def _ask(_: object, *question: Any) -> bytes | None:
    from gpud._memory import questions, watch

    assert watch.current is not None
    watch.current.catch_up()
    watch.current.is_asking = True
    # As bytes, since a call's result is searched object by object for what must stay.
    return pickle.dumps(questions.report(watch.current, *question)) if question else None


def _predict(target: object, data: object, batch_size: int | None) -> object:
    import sys

    from gpud._training.faults import Refusal

    if "torch" not in sys.modules:
        hint = "call a model of another kind through its own method, or with gpud.apply"
        raise InvalidRequest("gpud.predict runs torch models, and this learner has none", hint)
    from gpud._memory import prediction

    try:
        return prediction.predict(target, data, batch_size)
    except Refusal as refusal:
        raise InvalidRequest(str(refusal), refusal.hint) from None
