"""Takes a snapshot of the learner, and returns it only once it has loaded on trial."""

from __future__ import annotations

import collections
import gc
import itertools
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from gpud import _adapters
from gpud._adapters import Recipe
from gpud._links import namespace as namespaces
from gpud._mirror import misses, randomness
from gpud._pickling.state import state
from gpud._pickling.way import Optional
from gpud._remote import lasting_keys, objects
from gpud._runtime import cleanup, recovery
from gpud._runtime.caller import Caller
from gpud._snapshot import (
    background,
    environment,
    fidelity,
    modules,
    namespace,
    notebook,
    refusals,
    settings,
    warned,
)
from gpud._snapshot.archive import Form
from gpud._snapshot.changes import Changes
from gpud._snapshot.graph import Node
from gpud._snapshot.pickler import StepFailed
from gpud._snapshot.saver import Saver
from gpud._snapshot.trial import Trial
from gpud._system import memory, origins
from gpud._system.datagrams import Fd
from gpud._system.errors import DaemonError

Check = Callable[[], None]

_ALIKE = 3
_COMPRESSORS = ("gzip", "bz2", "lzma")
_PATIENCE_SECONDS, _POLL_SECONDS = 60, 0.02


def take(
    callers: Sequence[Caller], lossless: bool, form: Form, trial: Trial, check: Check
) -> tuple[Fd, list[Fd]]:
    """The snapshot and the files that it holds. The learner is as it was, whatever happens."""
    # A kernel has looked for work under way, and waits for none.
    if notebook.current is None:
        if lossless:
            refusals.if_any([*background.threads(), *background.processes()])
        _finish_work(check, form)
    cleanup.flush_files()
    given = warned.read()
    generators = randomness.generators()
    states = {name: each.get() for name, each in generators.items()}
    marks = {name: each.mark() for name, each in generators.items()}
    # Collections would take a third of the time, and run the learner's finalisers meanwhile.
    collects = gc.isenabled()
    gc.disable()
    try:
        contents = _gather(callers, form) | {"random": states, "warned": Optional(given)}
        with memory.watching(check) as check_both:
            return _write(contents, lossless, form, trial, check_both)
    finally:
        warned.apply(given)
        if collects:
            gc.enable()
        # A `__getstate__` of the user's may have drawn numbers.
        for name, generator in generators.items():
            if generator.mark() != marks[name]:
                generator.set(states[name])


def _finish_work(check: Check, form: Form) -> None:
    # A snapshot for recovery holds up a call that has ended.
    schedule = recovery.schedule if form.is_for_recovery else None
    deadline = time.monotonic() + (schedule.patience if schedule else _PATIENCE_SECONDS)
    commands = background.commands()

    def running() -> Iterator[str]:
        yield from (f"the process {each.pid}" for each in commands if each.poll() is None)

    def check_time() -> None:
        check()
        unfinished = itertools.chain(cleanup.unfinished_work(), running())
        if time.monotonic() > deadline and (work := next(unfinished, None)):
            if form.is_for_recovery or form.file is not None:
                hint = "the learner is as it was; let that finish first"
                raise DaemonError(f"{work} is still running, and may be changing the learner", hint)
            raise DaemonError(
                f"{work} is still running after {_PATIENCE_SECONDS} s, and parking would end it",
                "the learner is as it was; park it once that has finished",
            )

    cleanup.wait_for_work(check_time)
    while any(running()):
        check_time()
        time.sleep(_POLL_SECONDS)


def _gather(callers: Sequence[Caller], form: Form) -> dict[str, Any]:
    # The clients of a worker of the first release have no links.
    sides = {id(each): each.side for each in callers if hasattr(each, "side") and each.side.home}
    needed = {key: side.owners.needed() for key, side in sides.items()}
    links = {key: side.describe(needed[key]) for key, side in sides.items()}
    in_main = (needed[k] for k, s in sides.items() if s.namespace.variables is origins.main())
    variables = namespace.wanted(itertools.chain(*in_main))
    return {
        **state.save(),
        "callers": [(e, _described(e, form) | {"links": links.get(id(e))}) for e in callers],
        "keys": _keys_of_parts(form),
        "variables": variables,
        "notebook": notebook.current and notebook.current.save(variables),
        "namespaces": namespaces.describe_all(),
        "lacking": misses.save(),
        "patches": namespace.find_patches(),
        # Without its end, a compressed file cannot be read. So these count even if not reached.
        "unfinished": [f for f in cleanup.open_files() if type(f).__module__ in _COMPRESSORS],
        "signals": _signal_handlers(),
        "outdated": _outdated_weights(),
        "standard_settings": settings.read(),
        "settings": {a.module: found for a in _adapters.active() if (found := a.settings())},
    }


def _outdated_weights() -> list[Optional]:
    """A notebook or a learner may have had a learner of its own, which trained these."""
    outdated = sys.modules.get("gpud._adapters.torch.outdated")
    return [Optional(each) for each in outdated.weights()] if outdated else []


def _signal_handlers() -> dict[int, Any]:
    """Those that the learner's code has set. Without its handler, a signal may end the worker."""
    found = {int(number): signal.getsignal(number) for number in signal.valid_signals()}
    return {
        number: handler
        for number, handler in found.items()
        if callable(handler)
        and not str(getattr(handler, "__module__", "")).startswith(("gpud.", "_signal", "torch."))
    }


def _keys_of_parts(form: Form) -> dict[int, Optional]:
    if not lasting_keys.are_wanted or form.file is not None:
        return {}
    found = lasting_keys.of_parts(state.root, objects.is_data)
    return {key: Optional(each) for key, each in found.items()}


def _described(caller: Caller, form: Form) -> dict[str, Any]:
    described = caller.describe()
    # A client knows each object by its first `id`, which must not follow the object as others do.
    held = {Recipe(int, (str(key),)): each for key, each in described["objects"].items()}
    if form.is_for_recovery:
        # An iterator that a loop in the client is going through must not cost the whole snapshot.
        optional = {key: Optional(each) for key, each in held.items()}
        return described | {"objects": {}, "optional_objects": optional}
    # No proxy will lead into a learner that is made of a checkpoint.
    return described | {"objects": held if form.file is None else {}}


def _write(
    contents: dict[str, Any], lossless: bool, form: Form, trial: Trial, check: Check
) -> tuple[Fd, list[Fd]]:
    """The user's own modules are saved whole if they can be, so that their code runs only once."""
    everything, imported = environment.read(), set(sys.modules)
    surroundings = environment.without_the_users(everything)
    try:
        return _write_for(surroundings, imported, contents, lossless, form, trial, check)
    except _MustImport as problem:
        if surroundings["modules"] == everything["modules"]:
            raise problem.error from None
    try:
        return _write_for(everything, imported, contents, lossless, form, trial, check)
    except _MustImport as problem:
        raise problem.error from None


class _MustImport(Exception):
    """A module of the user's cannot be saved, though importing it again may make what it has."""

    def __init__(self, error: DaemonError) -> None:
        self.error = error


def _write_for(
    surroundings: dict[str, Any],
    imported: set[str],
    contents: dict[str, Any],
    lossless: bool,
    form: Form,
    trial: Trial,
    check: Check,
) -> tuple[Fd, list[Fd]]:
    view = modules.Modules()
    fresh, common = trial.begin(surroundings, view)
    if lost := sorted(_adapters.registered() - fresh.registered):
        message = f"{lost[0]} is registered in native code, and no import registers it again"
        hint = "the learner is as it was; register it at the top level of a module"
        raise _MustImport(DaemonError(message, hint, "not picklable"))
    missing = {name for name in imported - fresh.modules if not name.startswith("gpud.")}
    changes = Changes(view, fresh.outline, common, check)
    # It can have a million objects, which every search of the heap would go through.
    fresh.outline.clear()
    own = [sys.modules[name] for name in surroundings["files"] if name in missing]
    contents = contents | {"modules": own, "exit_hooks": cleanup.exit_hooks(missing)}
    saver = Saver(contents, changes, missing, check, form)
    failed: collections.Counter[int] = collections.Counter()
    # Each round takes away a way of saving some object, so this ends.
    while True:
        try:
            root = saver.explore()
        except DaemonError as error:
            if error.reason == "not picklable" and _import_may_help(saver.graph.explore(own)):
                raise _MustImport(error) from None
            if not (notebook.current and notebook.current.drop(saver.graph, contents["variables"])):
                raise
            saver = Saver(contents, changes, missing, check, form)
            continue
        if lossless and "torch" in sys.modules:
            if notebook.current is None:
                refusals.if_any(_lost_tensors(saver, Saver({}, changes, missing, check, form)))
            else:
                refusals.if_any(_lost_graphs(saver, contents["variables"]))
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
            failed[cls := id(type(node.obj))] += 1
            # A trial stops at its first error, and one for each of many alike would take too long.
            is_usual = failed[cls] >= _ALIKE and node.way is not None and node.way.keeps_class
            alike = [n for n in saver.reached.values() if is_usual and id(type(n.obj)) == cls]
            for each in [n for n in alike if n.way and n.way.keeps_class] or [node]:
                saver.graph.reject(each, TypeError(why))


def _import_may_help(own: Node) -> bool:
    """It would not bring back the state of the user's own generator or connection."""
    *holders, part = (each.obj for each in own.cause())
    return own.is_lost and (any(map(modules.is_librarys, holders)) or not modules.is_stateful(part))


def _with_graphs(saver: Saver) -> list[Any]:
    return [each for each in saver.ways.tensors_with_graphs if id(each) in saver.reached]


def _lost_graphs(saver: Saver, variables: dict[str, Any]) -> list[str]:
    """For a notebook. All that a cell could name is saved, so any other tensor is a stray."""
    from gpud._snapshot import losses

    # A result that only `Out` holds need not keep its graph.
    names = notebook.holders(
        saver.graph, losses.with_unspent_graphs(_with_graphs(saver)), variables
    )
    return [f"the autograd graph of `{name}`" for name in names]


def _lost_tensors(saver: Saver, spare: Saver) -> list[str]:
    from gpud._snapshot import losses

    # A snapshot leaves out of `__main__` only what a client has too.
    for value in namespace.variables().values():
        if id(value) not in saver.reached:
            spare.graph.explore((value,))
    safe = saver.storages().keys() | spare.ways.storages.keys()
    return list(losses.of_torch(_with_graphs(saver), safe))
