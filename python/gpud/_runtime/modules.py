"""Imports the caller's modules from the code that the caller has, and gives them its variables.

The caller has run each of them already. So a second run must change nothing but the module.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import linecache
import marshal
import sys
import types
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, SourceFileLoader
from typing import Any

from gpud._adapters.protocols import loading
from gpud._adapters.standard import STANDARD
from gpud._links.client_side import Sharing
from gpud._mirror import entries, key_places, made_models, misses, packed_edits, passed, variables
from gpud._mirror.packed_edits import Packed
from gpud._mirror.variables import ABSENT, Edit
from gpud._runtime import (
    asking,
    first_answers,
    first_values,
    library_changes,
    module_changes,
    reloading,
    settling,
    sparing,
    surroundings,
)
from gpud._system import import_hooks, sources
from gpud._system.errors import TransferError
from gpud._system.sources import Source

#: By module: the caller's source, and the pickled edits that make its first values the caller's.
_given: dict[str, tuple[Source, bytes]] = {}
module_changes.names = _given.keys()
passed.of_the_caller = module_changes.of_the_caller
misses.find_caller = lambda: asking.caller
key_places.agreed_sights = module_changes.agreed_sights
entries.is_in_learner = lambda: module_changes.sharing is Sharing.LASTING
#: By module and variable: the edits that wait for its import.
_waiting: dict[str, dict[str, Packed]] = {}
#: By module and path: an edit that has been made, and what it has replaced.
_made: dict[tuple[str, str], tuple[Edit, Edit]] = {}
#: The modules whose import in the caller had not ended when it last told of them.
_unfinished: set[str] = set()


def take(code: dict[str, Any], edits: dict[str, list[Any]], python: str) -> None:
    """`code` has by module its source, its first values, and whether the caller has run it again.

    That is None while the caller's first run goes on.
    """
    _install()
    stale = []
    for name, (fields, start, is_rerun) in code.items():
        source = Source(*fields)
        if python != sys.implementation.cache_tag:
            source = source._replace(code=None)
        _given[name] = source, start
        if is_rerun:
            _forget(name)
        if name in sys.modules:
            stale.append((name, is_rerun))
            if name in _unfinished:
                _waiting[name] = first_values.take(sys.modules[name], start)
                edits.setdefault(name, [])
        (_unfinished.add if is_rerun is None else _unfinished.discard)(name)
    for name, packed in edits.items():
        waiting = _waiting.setdefault(name, {})
        for place, each in packed:
            waiting.pop(place, None)
            waiting[place] = each
    # One that fails must not keep the others from the caller's code.
    with contextlib.ExitStack() as steps:
        for name in edits:
            steps.callback(_edit_when_imported, name)
        for name, is_rerun in reversed(stale):
            steps.callback(_bring_up_to_date, name, is_rerun)


def _forget(name: str) -> None:
    _waiting.pop(name, None)
    for key in [key for key in _made if key[0] == name]:
        del _made[key]


def _bring_up_to_date(name: str, is_rerun: bool) -> None:
    module, source = sys.modules[name], _given[name][0]
    has = sources.of(module) if sources.is_users(name, module) else None
    if has is not None and not is_rerun and (has.is_like(source) or source[1:3] == (None, None)):
        module_changes.note_import(name)
        return
    if has is None or has.file != source.file:
        # It is a namesake. What came from it goes on working.
        del sys.modules[name]
    else:
        kept = [] if is_rerun else reloading.untouched(has.text, source.text)
        late = _waiting.pop(name, {})
        try:
            reloading.reload(module, functools.partial(_repeat, module), kept)
        finally:
            _waiting[name] = late
    made_models.forget_replaced()


def save() -> dict[str, Any]:
    """For a snapshot, in built-in types."""
    waiting = {name: dict(each) for name, each in _waiting.items() if each}
    for name, edit in library_changes.to_restore():
        waiting.setdefault(name, {})[packed_edits.place_of(name, edit)] = packed_edits.pack(edit)
    given = {
        name: (tuple(source), first_values.for_snapshot(start, first_answers.of_last_run.get(name)))
        for name, (source, start) in _given.items()
    }
    return {
        "given": given,
        "imported": {name: tuple(each) for name, each in sources.imported.items()},
        "waiting": waiting,
        "made_models": made_models.save(),
        "standard": sorted(STANDARD.in_use),
    }


def restore(saved: dict[str, Any]) -> None:
    _install()
    _given.update({name: (Source(*each), start) for name, (each, start) in saved["given"].items()})
    sources.imported.update({name: Source(*each) for name, each in saved["imported"].items()})
    _waiting.update(saved["waiting"])
    made_models.restore(saved.get("made_models", ()))
    STANDARD.in_use.update(saved.get("standard", ()))
    for name in saved["waiting"]:
        _edit_when_imported(name)


class _Finder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        # A reload that the worker's own code asks for is from the file.
        if target is not None:
            _given.pop(name, None)
        if name not in _given:
            return None
        source = _given[name][0]
        return importlib.util.spec_from_file_location(
            name,
            source.file,
            loader=SourceFileLoader(name, source.file),
            submodule_search_locations=source.folders and list(source.folders),
        )


@functools.cache
def _install() -> None:
    from_file = sources.run

    def run(loader: SourceFileLoader, module: types.ModuleType) -> None:
        given = _given.get(module.__name__)
        if given and given[0].file == loader.path and sys.modules.get(module.__name__) is module:
            _repeat(module)
        else:
            from_file(loader, module)

    sources.run = run
    sys.meta_path.insert(0, _Finder())


def _repeat(module: types.ModuleType) -> None:
    name = module.__name__
    source, start = _given[name]
    code = _code(name, source)
    with _outermost() as imported:
        answers = first_values.answers(start)
        with first_answers.given(name, code.co_filename, answers), sparing.files(code):
            exec(code, vars(module))
        sources.note(module, source)
        imported.append(name)
        module_changes.note_import(name)
        # Modules that import this one see these values. What they add to it, they add themselves.
        _waiting[name] = first_values.take(module, start) | _waiting.get(name, {})
        for packed in _waiting[name].values():
            if packed[-1] and not _adds(module, edit := packed_edits.load(name, packed)):
                variables.apply(module, edit)


def _code(name: str, source: Source) -> Any:
    if source.text is not None:
        # With no time, `inspect` and tracebacks keep to these lines and do not read the file.
        lines = importlib.util.decode_source(source.text).splitlines(keepends=True)
        linecache.cache[source.file] = len(source.text), None, lines, source.file
    if source.code is not None:
        return marshal.loads(source.code)
    if source.text is not None:
        return compile(source.text, source.file, "exec", dont_inherit=True)
    raise TransferError(
        f"{source.file} has changed since you imported it, and the code that you have is lost",
        f"run importlib.reload(sys.modules[{name!r}]) to use the file as it is now",
    )


@contextlib.contextmanager
def _outermost() -> Iterator[list[str]]:
    """Sets the stage as it was for the caller's import, and puts it back afterwards."""
    if sources.repeating.modules is not None:
        yield sources.repeating.modules
        return
    with module_changes.of_the_caller(), _without_additions() as imported:
        yield imported


@contextlib.contextmanager
def _without_additions() -> Iterator[list[str]]:
    # The caller's values already hold what this import will add.
    standing = [(key[0], *each) for key, each in _made.items() if _stands(key[0], each[0])]
    for name, edit, undo in reversed(standing):
        if edit.how == "fill" or undo.how == "delete":
            variables.apply(sys.modules[name], undo)
    imported = sources.repeating.modules = list[str]()
    stops = len(settling.stopped)
    try:
        with surroundings.unchanged():
            yield imported
            _edit(imported)
    except BaseException:
        # The thread may be any of theirs. Their next import starts another.
        if len(settling.stopped) > stops:
            _unimport(imported)
        raise
    finally:
        sources.repeating.modules = None
        for name, edit, _ in standing:
            variables.apply(sys.modules[name], edit)


def _unimport(names: list[str]) -> None:
    for name in names:
        module = sys.modules.pop(name, None)
        sources.imported.pop(name, None)
        module_changes.forget_import(name)
        package, _, last = name.rpartition(".")
        members = getattr(sys.modules.get(package), "__dict__", {})
        if module is not None and members.get(last) is module:
            del members[last]


def _adds(module: types.ModuleType, edit: Edit) -> bool:
    is_new = variables.look_up(module, edit.path) is ABSENT
    return edit.how == "fill" or (is_new and len(edit.path) > 1)


def _stands(name: str, edit: Edit) -> bool:
    now = variables.look_up(sys.modules.get(name), edit.path)
    if edit.how != "fill":
        return variables.is_same(now, edit.value)
    return issubclass(type(now), list | set) and set(map(id, now)) == set(map(id, edit.value))


def _edit_when_imported(name: str) -> None:
    if name not in _given:
        import_hooks.when_imported(name, lambda: _edit([name]), (_edit, name))
    elif name in sys.modules:
        _edit([name])


def _edit(names: list[str]) -> None:
    # It tells a tensor that it has come to a worker, and so goes back to its GPU.
    caller: Any = asking.caller
    outer, loading.receiver = loading.receiver, caller or loading.receiver
    try:
        _make_edits(names)
    finally:
        loading.receiver = outer


def _make_edits(names: list[str]) -> None:
    # Load them all first: that imports modules, which add their names here, and may add to these.
    loaded = [
        (name, place, packed_edits.load(name, packed))
        for name in names
        for place, packed in _waiting.pop(name, {}).items()
    ]
    for name, place, edit in loaded:
        module = sys.modules[name]
        earlier = _made.pop((name, place), None)
        if name in _given and edit.how in ("set", "fill"):
            _made[name, place] = edit, earlier[1] if earlier else _undoing(module, edit)
        if edit.how != "follow":
            variables.apply(module, edit)
    for name, _, edit in loaded:
        if edit.how == "follow":
            library_changes.follow(name, edit.path)


def _undoing(module: types.ModuleType, edit: Edit) -> Edit:
    now = variables.look_up(module, edit.path)
    if edit.how == "fill":
        return edit._replace(value=list(now) if issubclass(type(now), list | set) else [])
    return Edit(edit.path, "delete" if now is ABSENT and len(edit.path) > 1 else "set")
