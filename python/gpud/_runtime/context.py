"""Applies the changes that `gpud._mirror.context` has noticed in the caller's process."""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib
import logging
import os
import sys
import warnings
from typing import Any

from gpud._links.client_side import Sharing
from gpud._mirror import log_files, made_models, randomness, settings
from gpud._pickling import old_names
from gpud._pickling.state import state
from gpud._remote import edits
from gpud._runtime import asking, module_changes, modules, notices, surroundings
from gpud._runtime.caller import Caller
from gpud._system import grant, import_hooks

#: The header of the notebook cell that is calling, if one is.
cell: dict[str, Any] | None = None


class _Forwarder(logging.Handler):
    """Stands for the handlers that one logger has in the client."""

    def __init__(self, logger: str) -> None:
        super().__init__()
        self._logger = logger

    def emit(self, record: logging.LogRecord) -> None:
        try:
            record = copy.copy(record)
            files = asking.submitted.log_files.get(self._logger, []) if asking.submitted else []
            written = log_files.write(files, record)
            record.msg, record.args = record.getMessage(), None
            if record.exc_info:
                record.exc_text = logging.Formatter().formatException(record.exc_info)
                record.exc_info = None
            plain = (str, int, float, type(None))
            fields = {k: v if isinstance(v, plain) else repr(v) for k, v in vars(record).items()}
            notices.send("log", (self._logger, fields, written))
        except Exception:
            self.handleError(record)


def apply(changes: dict[str, Any], caller: Caller) -> None:
    global cell
    surroundings.enter(caller)
    if changes.keys() == {"states"}:
        # All that comes with most calls of a program that draws random numbers.
        return _apply_after_imports(changes, caller)
    if "attach" in changes and state.root:
        surroundings.adopt(*changes["attach"])
    apply_environment(changes)
    surroundings.note_variables(changes.get("env", ()))
    cell = changes.get("cell", cell)
    if "home" in changes:
        caller.meet(changes["home"])
        made_models.meet(caller)
    if "sharing" in changes:
        module_changes.sharing = Sharing[changes["sharing"]]
    # An import that fails is reported once the rest has been applied, since none is sent again.
    with contextlib.ExitStack() as steps:
        if "modules" in changes or "patch" in changes:
            steps.enter_context(module_changes.of_the_caller())
        steps.callback(_apply_after_imports, changes, caller)
        for module, host in reversed(changes.get("plugins", ())):
            steps.callback(import_hooks.when_imported, host, functools.partial(_plug_in, module))
        for module in reversed(changes.get("imports", ())):
            steps.callback(_import, module)
        for each in reversed(changes.get("modules", ())):
            caller.modules.update(each[0])
            steps.callback(modules.take, *each)


def _import(module: str) -> None:
    # The caller's settings already hold what its own import did to them.
    if module not in sys.modules:
        with surroundings.unchanged():
            importlib.import_module(module)


def _plug_in(module: str) -> None:
    # It may be of no use here, so its failure must not be that of its host's import.
    with contextlib.suppress(Exception):
        _import(module)


def _apply_after_imports(changes: dict[str, Any], caller: Caller) -> None:
    if "filters" in changes:
        filter_warnings(changes["filters"])
    for module, pickled in changes.get("settings", {}).items():
        defer("settings", module, pickled, caller)
    if "follows" in changes:
        caller.stream = randomness.Stream() if changes["follows"] else None
    for kind in ("states", "seeds"):
        for module, value in changes.get(kind, {}).items():
            defer(kind, module, value, caller)
    if "patch" in changes:
        (patch := changes["patch"]).apply()
        if isinstance(patch.owner, type) and patch.owner in caller.side.members:
            # It must not go back as the learner's own change.
            caller.side.members.note_one(patch.owner, patch.name)
    for edit in changes.get("edits", ()):
        edits.apply(caller.operations.objects.get(edit.owner), edit)


def defer(kind: str, module: str, value: Any, caller: Caller) -> None:
    """Gives a library its "settings", "states" or "seeds", now or once it has been imported."""
    # Every change of settings counts, but only the last random state or seed.
    key = object() if kind == "settings" else module
    state.deferred[key] = kind, module, value, caller
    import_hooks.when_imported(module, lambda: _give(*state.deferred.pop(key)), key)


def _give(kind: str, module: str, value: Any, caller: Caller) -> None:
    if kind == "settings":
        settings.apply(module, old_names.loads(value))
        surroundings.note_settings(module)
        return
    if kind == "states":
        (caller.stream or randomness.Stream()).adopt(module, value)
    else:
        randomness.generators()[module].seed(value)
    surroundings.note_random_state(module)


def filter_warnings(filters: list[Any]) -> None:
    known = []
    for action, message, (module, name), *rest in filters:
        if isinstance(category := getattr(sys.modules.get(module), "__dict__", {}).get(name), type):
            known.append((action, message, category, *rest))
    warnings.resetwarnings()
    warnings.filters.extend(known)  # type: ignore[attr-defined]


def apply_environment(changes: dict[str, Any]) -> None:
    if "path" in changes:
        sys.path[:] = changes["path"]
    for name, value in changes.get("env", {}).items():
        if name not in grant.OWN_VARIABLES:
            surroundings.set_variable(name, value)
    for name, (level, has_handlers, propagate) in changes.get("loggers", {}).items():
        state.loggers[name] = (level, has_handlers, propagate)
        logger = logging.getLogger(name)
        # Each setLevel writes to every logger, which after a fork copies their pages.
        if logger.level != level:
            logger.setLevel(level)
        logger.propagate = propagate
        logger.handlers = [each for each in logger.handlers if not isinstance(each, _Forwarder)]
        if has_handlers and not logger.handlers:
            logger.addHandler(_Forwarder(name))
    if "process" in changes:
        _become_like(**changes["process"])
    if "cwd" in changes:
        os.chdir(changes["cwd"])
        surroundings.note_directory()


def _become_like(argv: list[str], umask: int | None, cpus: set[int]) -> None:
    """Takes the caller's values. Otherwise they come from the client that started the daemon."""
    sys.argv[:] = argv
    if umask is not None:
        os.umask(umask)
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, cpus)
