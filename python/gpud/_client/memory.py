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
from gpud._memory.listing import whole
from gpud._memory.report import MemoryReport
from gpud._reclaim import methods
from gpud._remote.proxy import Proxy
from gpud._runtime import wishes
from gpud._system.arguments import count
from gpud._system.collector import without_collections
from gpud._system.errors import DaemonError, InvalidRequest
from gpud._system.units import format_bytes

__all__ = ["MemoryReport", "memory", "predict"]


def memory(
    learner: Proxy = NOTEBOOK, *, top: int | None = None, libraries: bool = True
) -> MemoryReport:
    """Reports what holds a learner's memory: its tensors, and what keeps each alive.

        print(gpud.memory(learn, top=3))

    It waits for a running call, and runs none of the learner's code: no property, `__getattr__`,
    hook or checkpoint.

    Args:
        learner: Any proxy of the learner. In the gpud kernel, leave it out to report on the
            notebook.
        top: Limits `tensors` to that many of the largest. The totals are still of all.
        libraries: Whether to search the globals of installed libraries, which takes most of the
            time. Searching torch's also gives the worker its own copy of some 130 MiB of host
            memory that it had shared.

    Returns:
        A `MemoryReport`.

    Raises:
        DaemonError: The learner is parked, and stays so. The message gives the size of its
            snapshot.
    """
    top = None if top is None else count("top", top, least=0)
    if learner is NOTEBOOK:
        return _of_the_notebook(top, bool(libraries))
    own, key = target_of(learner, "memory")
    # The daemon should measure a worker that is awake and has finished its calls.
    _call_unless_parked(own, key)
    facts = own.describe()
    pickled = _call_unless_parked(own, key, facts, top, bool(libraries))
    with without_collections():
        return whole(*pickle.loads(pickled))


def predict(
    learner: Proxy,
    data: object,
    batch_size: int | None = None,
    *,
    inputs: int | str | Iterable[str] | None = None,
) -> Any:
    """Runs a learner's model over data, in device memory that does not grow with the data.

        outputs = gpud.predict(learn, torch.randn(10_000, 1024), batch_size=256)

    The model runs in eval mode without autograd, and each module's mode is restored afterwards.
    Each batch's output moves to the host at once. The command `gpud predict` and gRPC's `Predict`
    run the same code, and name several outputs by their keys and positions, such as `logits` and
    `extra.0`.

    Args:
        learner: The model is the learner if that is a module, else its `model`, else its only
            module. Or pass the proxy of one, such as `learn.teacher`.
        data: A tensor or an array, a tuple or dict of them, a Dataset, a DataLoader, or a handle or
            proxy of one.
        batch_size: 32 by default. A loader keeps its order and its batches, which are split only if
            you give a smaller size.
        inputs: How many parts of a tuple `forward` gets, or which keys of a dict. It replaces the
            first two rules below.

    Returns:
        The outputs, joined on the CPU. Tuples, lists, dicts and dataclasses of tensors keep their
        form. The first axis of each tensor must count the examples.

    Raises:
        InvalidRequest: It would have to guess, as in the cases below.

    What `forward` gets:
        - Of a tuple, as many parts as it requires, so `(x, y)` gives it `x`. A named tuple that
          names them all counts as a dict.
        - Of a dict, the keys that it takes, without `labels`. If it requires one argument that is
          no key, it gets the dict.
        - A loader's list of strings is split with the batch, and so is an array of objects, which
          arrives as lists. Other values, such as `"use_cache": False`, go whole to every call.
        - Floats keep their type. If the model refuses it, they are converted to that of the
          weights.

    What is refused:
        - A tuple whose next part could be a target or an optional argument, as `(x, m)` for
          `forward(x, mask=None)`. Write `inputs=2` or `inputs=1`. An argument whose default is a
          boolean or a string does not count.
        - A tuple whose next part could be meant for a keyword or a later argument, as for
          `forward(x, *, mask=None)` or `forward(x, **kwargs)`. Pass a dict, or write `inputs=1`.
        - Any other list that is as long as the data. Use a tensor or
          `np.array(values, dtype=object)` to split it, or `collections.UserList(values)` to pass it
          whole.
        - A dict that has a value, other than text, that `forward` does not take, and lacks one of
          its optional arguments. Use the model's name for that key, or write `inputs=["x"]`.
        - `labels` that change the predictions, in a trial on four examples. Name the keys in
          `inputs`, with or without them.
        - A conversion that would change a value beyond ±2²⁴, such as a time or an id. Convert it
          yourself, as in `(t - start).float()` or `t.astype("float32")`.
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
    return questions.pickled_report(watch.current, *question) if question else None


def _predict(target: object, data: object, batch_size: int | None, inputs: Any = None) -> object:
    import sys

    if "torch" not in sys.modules:
        hint = "call a model of another kind through its own method, or with gpud.apply"
        raise InvalidRequest("gpud.predict runs torch models, and this learner has none", hint)
    from gpud._training import prediction

    return prediction.predict(target, data, batch_size, inputs)
