"""Fetches a global of the caller's when code computes its name, as in `globals()[name]`.

No bytecode shows such a name. So a function that uses `globals`, `eval` or `exec` gets those below.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterator, MutableMapping
from types import CodeType, FrameType
from typing import Any

from gpud._links import namespace
from gpud._runtime import asking
from gpud._system import origins
from gpud._system.errors import TransferError

_Dict: Any = dict
_fetching = threading.RLock()
#: In a forked child: the client whose call was running at the fork.
_parents: Any = None


def install() -> None:
    namespace.stand_ins.update(globals=get_globals, eval=evaluate, exec=execute)
    origins.main()["__getattr__"] = _attribute_of_main
    os.register_at_fork(before=_note_caller, after_in_parent=_forget_caller)


def _note_caller() -> None:
    global _parents
    _parents = asking.caller or _parents


def _forget_caller() -> None:
    global _parents
    _parents = None if asking.caller else _parents


def _client_of(variables: dict[str, Any]) -> Any:
    client: Any = asking.caller or _parents
    return client if client is not None and client.side.namespace.variables is variables else None


def _fetch(variables: dict[str, Any], name: object) -> None:
    if type(name) is not str or (client := _client_of(variables)) is None:
        return
    if name in variables:
        client.side.owners.check([name])
    elif name.startswith("__"):
        return
    elif asking.submitted is not None:
        if name in asking.submitted.names:
            raise TransferError(
                f"the global `{name}` has a computed name, so it did not come with the call",
                f'first write gpud.push(learn, "{name}"), or pass it as an argument',
            )
    elif asking.caller is not None:
        with _fetching:
            client.call("global", name)
    elif name in _names_of(client):
        raise TransferError(
            f"the global `{name}` is first used in a child process, and its name is computed",
            f'read it in the call before that process starts, as with globals()["{name}"]',
        )


def _names_of(client: Any) -> list[str]:
    submitted = asking.submitted
    return client.call("ask", names_of_globals) if submitted is None else submitted.names


def names_of_globals() -> list[str]:
    """In the client. A notebook's history is left out."""
    main = origins.main()
    hidden = main["get_ipython"]().user_ns_hidden if "get_ipython" in main else {}
    own = (n for n, value in list(main.items()) if n not in hidden or hidden[n] is not value)
    return [name for name in own if not name.startswith("__")]


class _Globals(MutableMapping[str, Any], _Dict):  # type: ignore[misc]
    """A view of the variables. It is a dict, and has a copy of them, for `timeit` and the like."""

    def __init__(self, variables: dict[str, Any]) -> None:
        _Dict.__init__(self, variables)
        self.variables = variables

    def __getitem__(self, name: str) -> Any:
        _fetch(self.variables, name)
        return self.variables[name]

    def __setitem__(self, name: str, value: object) -> None:
        # Only a global that the caller has sent goes back.
        _fetch(self.variables, name)
        self.variables[name] = value

    def __delitem__(self, name: str) -> None:
        _fetch(self.variables, name)
        del self.variables[name]

    def __iter__(self) -> Iterator[str]:
        client = _client_of(self.variables)
        theirs = _names_of(client) if client else ()
        return iter(dict.fromkeys([*theirs, *self.variables]))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.variables,)


def _view(frame: FrameType) -> dict[str, Any]:
    # A cell has only the variables that `-i` sends.
    is_cell = frame.f_code.co_filename.startswith("<%%gpud")
    return (
        frame.f_globals if is_cell or not _client_of(frame.f_globals) else _Globals(frame.f_globals)
    )


def get_globals() -> dict[str, Any]:
    return _view(sys._getframe(1))


def evaluate(source: Any, /, globals: Any = None, locals: Any = None) -> Any:
    return eval(*_prepared("eval", source, globals, locals))


def execute(source: Any, /, globals: Any = None, locals: Any = None, **options: Any) -> None:
    exec(*_prepared("exec", source, globals, locals), **options)


def _prepared(mode: str, source: Any, outer: Any, inner: Any) -> tuple[Any, Any, Any]:
    """The arguments for the built-in, once the globals that the source names are here."""
    frame = sys._getframe(2)
    if outer is None:
        outer, inner = _view(frame), frame.f_locals if inner is None else inner
    if isinstance(source, str | bytes):
        source = source.lstrip() if mode == "eval" else source
        source = compile(source, "<string>", mode, dont_inherit=True)
    if type(outer) is _Globals:
        outer, inner = outer.variables, outer.variables if inner is outer else inner
        for name in namespace.names_in(source) if type(source) is CodeType else ():
            if inner is None or name not in inner:
                _fetch(outer, name)
    return source, outer, inner


def _attribute_of_main(name: str) -> Any:
    """For `getattr(sys.modules[__name__], name)`. Libraries that search modules fetch nothing."""
    frame = sys._getframe(1)
    if frame.f_globals is origins.main() and name in (found := _view(frame)):
        return found[name]
    raise AttributeError(f"module '__main__' has no attribute {name!r}")
