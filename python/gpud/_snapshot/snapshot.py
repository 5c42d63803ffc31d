"""Takes a snapshot of the learner, and returns it only once it has loaded on trial."""

from __future__ import annotations

import gc
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

from gpud import _adapters
from gpud._adapters import Recipe
from gpud._mirror import randomness
from gpud._pickling.state import state
from gpud._runtime import cleanup
from gpud._runtime.caller import Caller
from gpud._snapshot import background, environment, fidelity, namespace
from gpud._snapshot.changes import Changes
from gpud._snapshot.pickler import StepFailed
from gpud._snapshot.saver import Saver
from gpud._snapshot.trial import Trial
from gpud._system.datagrams import Fd
from gpud._system.errors import DaemonError

Check = Callable[[], None]

_MOST_LOSSES = 4
_PATIENCE_SECONDS = 60


def take(
    callers: Sequence[Caller], lossless: bool, trial: Trial, check: Check
) -> tuple[Fd, list[Fd]]:
    """The snapshot and the files that it holds. The learner is as it was, whatever happens."""
    if lossless:
        _refuse_to_lose([*background.threads(), *background.processes()])
    _finish_work(check)
    generators = randomness.generators()
    states = {name: each.get() for name, each in generators.items()}
    marks = {name: each.mark() for name, each in generators.items()}
    # Collections would take a third of the time, and run the learner's finalisers meanwhile.
    collects = gc.isenabled()
    gc.disable()
    try:
        return _write(_gather(callers, lossless) | {"random": states}, lossless, trial, check)
    finally:
        if collects:
            gc.enable()
        # A `__getstate__` of the user's may have drawn numbers.
        for name, generator in generators.items():
            if generator.mark() != marks[name]:
                generator.set(states[name])


def _finish_work(check: Check) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS

    def check_time() -> None:
        check()
        if time.monotonic() > deadline and (work := next(cleanup.unfinished_work(), None)):
            raise DaemonError(
                f"{work} is still running after {_PATIENCE_SECONDS} s, and parking would end it",
                "the learner is as it was; park it once that has finished",
            )

    cleanup.wait_for_work(check_time)
    cleanup.flush_files()


def _gather(callers: Sequence[Caller], lossless: bool) -> dict[str, Any]:
    return {
        **state.save(),
        "callers": [(caller, _described(caller)) for caller in callers],
        "variables": namespace.wanted(callers, lossless),
        "patches": namespace.find_patches(),
        "exit_hooks": cleanup.exit_hooks(),
        "settings": {a.module: found for a in _adapters.active() if (found := a.settings())},
    }


def _described(caller: Caller) -> dict[str, Any]:
    described = caller.describe()
    # A client knows each object by its first `id`, which must not follow the object as others do.
    objects = {Recipe(int, (str(key),)): each for key, each in described["objects"].items()}
    return described | {"objects": objects}


def _write(
    contents: dict[str, Any], lossless: bool, trial: Trial, check: Check
) -> tuple[Fd, list[Fd]]:
    surroundings, imported = environment.read(), set(sys.modules)
    baseline, fresh = trial.begin(surroundings)
    missing = {name for name in imported - fresh if not name.startswith("gpud.")}
    changes = Changes(baseline, check)
    saver = Saver(contents, changes, missing, check)
    # Each round takes away a way of saving some object, so this ends.
    while True:
        root = saver.explore()
        if lossless and "torch" in sys.modules:
            _refuse_to_lose(_lost_tensors(saver, Saver({}, changes, missing, check)))
        try:
            memfd, steps = saver.write(root, surroundings)
        except StepFailed as failure:
            saver.graph.reject(failure.node, failure.error)
            continue
        files = saver.ways.held.fds
        if not (failures := trial.load(memfd, files, fidelity.expect(steps))):
            return memfd, files
        memfd.close()
        for node, why in {steps[number].node: why for number, why in failures}.items():
            saver.graph.reject(node, TypeError(why))


def _lost_tensors(saver: Saver, spare: Saver) -> list[str]:
    from gpud._snapshot import losses

    # A lossless snapshot leaves out of `__main__` only what a client has too.
    for value in namespace.variables().values():
        if id(value) not in saver.reached:
            spare.graph.explore((value,))
    with_graphs = [each for each in saver.ways.tensors_with_graphs if id(each) in saver.reached]
    return list(losses.of_torch(with_graphs, saver.storages().keys() | spare.ways.storages.keys()))


def _refuse_to_lose(lost: list[str]) -> None:
    if lost:
        more = f", and {len(lost) - _MOST_LOSSES} more" if len(lost) > _MOST_LOSSES else ""
        raise DaemonError(
            f"parking would lose {', '.join(lost[:_MOST_LOSSES])}{more}",
            "`gpud park` waits for what Python would at exit, and parks it without the rest",
        )
