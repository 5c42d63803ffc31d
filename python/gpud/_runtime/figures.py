"""Makes the figures in a worker act as the caller's, so that one can be saved after the call.

A call begins with the caller's changes to the figures that both have. When it first uses pyplot, it
gets the caller's current figure. When it ends, the caller gets those that it has made or changed.
"""

from __future__ import annotations

import contextlib
import importlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from gpud._remote import twins
from gpud._remote.twins import REGISTRY, Twin, Update, Version
from gpud._runtime import asking
from gpud._system import import_hooks
from gpud._system.errors import TransferError

#: Every function of pyplot that draws, or picks a figure, begins with one of these.
_ENTRANCES = ("get_active", "get_fig_manager", "get_all_fig_managers", "set_active")
#: Whether the caller shares its pyplot. None until this call uses pyplot.
_has_pyplot: bool | None = None


def install() -> None:
    import_hooks.when_imported(REGISTRY, _watch_entrances)
    import_hooks.when_imported("matplotlib.pyplot", _watch_numbers)
    twins.on_arrival[:] = [_adopt]


def _registry() -> Any:
    return sys.modules[REGISTRY].Gcf


def _watch_entrances() -> None:
    for name in _ENTRANCES:
        setattr(_registry(), name, staticmethod(_after_borrowing(getattr(_registry(), name))))


def _watch_numbers() -> None:
    """A new figure takes the next free number, which the caller's figure must not take later."""
    pyplot = vars(sys.modules["matplotlib.pyplot"])
    pyplot["get_fignums"] = _after_borrowing(pyplot["get_fignums"])


def _after_borrowing(entrance: Callable[..., Any]) -> Callable[..., Any]:
    def enter(*args: Any) -> Any:
        if _has_pyplot is None and asking.caller is not None:
            _borrow()
        return entrance(*args)

    return enter


@contextlib.contextmanager
def _without_borrowing() -> Iterator[None]:
    global _has_pyplot
    before, _has_pyplot = _has_pyplot, False
    try:
        yield
    finally:
        _has_pyplot = before


def _home() -> bytes | None:
    return None if asking.caller is None else asking.caller.operations.home


def _shared() -> list[Twin]:
    """The figures that the present caller has too."""
    found = twins.known.values()
    return [each for each in found if each.agreed is not None and each.caller == _home()]


def _adopt(twin: Twin, is_open: bool) -> None:
    twin.caller = _home()
    if is_open and not twin.is_open:
        with _without_borrowing():
            _make_current(twin.figure)
        twin.was_open = True


def _close(twin: Twin) -> None:
    twin.was_open = False
    if twin.is_open:
        _registry().destroy_fig(twin.figure)


def catch_up() -> None:
    """Call it as a call begins, since that may draw on any `Axes` that the learner has kept."""
    global _has_pyplot
    # A finaliser may have used pyplot after the last call's `hand_over`.
    _has_pyplot = None
    if not (twins.known and (shared := _shared())):
        return
    updates, dropped = asking.ask(_changes_since, {each.key: each.agreed for each in shared})
    list(map(twins.take_from_caller, updates))
    for twin in shared:
        if twin.key in dropped:
            twin.agreed = None
            _close(twin)


def keep_apart() -> None:
    """Call it in place of `catch_up` for a submitted call, whose figures stay here."""
    global _has_pyplot
    _has_pyplot = False


def _borrow() -> None:
    global _has_pyplot
    _has_pyplot = False
    if (answer := asking.ask(_lend)) is None:
        return
    still_open, current, update = answer
    for twin in list(twins.known.values()):
        if twin.was_open and twin.key not in still_open:
            _close(twin)
    found = twins.take_from_caller(update) if update else twins.known.get(current)
    if found is not None:
        _adopt(found, is_open=True)
        _make_current(found.figure)
    _has_pyplot = True


def hand_over() -> None:
    """Call it as a call ends."""
    global _has_pyplot
    if _has_pyplot is None and not twins.known:
        return
    try:
        _hand_over()
    finally:
        _has_pyplot = None


def _hand_over() -> None:
    managers = twins.managers().values() if _has_pyplot else ()
    now_open = [twins.of(each.canvas.figure) for each in managers]
    opened = [each for each in now_open if not each.was_open]
    closed = [each for each in _shared() if each.was_open and not each.is_open]
    sent = [*(each for each in _shared() if each.has_news and each not in opened), *opened]
    with _without_borrowing():
        updates = [each.export_or_draw() for each in sent]
    for twin in (*opened, *closed):
        twin.was_open = twin.is_open
    for twin in sent:
        # If the caller refuses the change, the next call brings the caller's version.
        twin.caller, twin.agreed = _home(), twin.version
    if updates or closed or now_open:
        keys = ([each.key for each in some] for some in ([*opened, *now_open[-1:]], closed))
        asking.ask(_take, updates, *keys)


def close_shared() -> None:
    """Closes here what the caller has, which a notebook would otherwise show twice."""
    for twin in list(twins.known.values()):
        if twin.was_open:
            _close(twin)


def _make_current(figure: Any) -> None:
    if (manager := twins.managers().get(id(figure))) is None:
        pyplot = importlib.import_module("matplotlib.pyplot")
        number = max(_registry().figs, default=0) + 1
        manager = pyplot._get_backend_mod().new_figure_manager_given_figure(number, figure)
        vars(figure)["number"] = number  # before matplotlib 3.10, nothing else sets it
        _registry()._set_new_active_manager(manager)
    _registry().set_active(manager)


# The rest runs in the client.
def _may_use_pyplot() -> bool:
    """pyplot is for one thread, and the trials of a sweep must not draw on each other's figures."""
    return threading.current_thread() is threading.main_thread()


def _changes_since(agreed: dict[bytes, Version]) -> tuple[list[Update], set[bytes]]:
    """The figures that have changed here, and those that are gone."""
    updates = []
    for key, version in agreed.items():
        twin = twins.known.get(key)
        if twin and twin.version != version and not twin.is_picture:
            # The call may have no use for it. If it draws on the old one, that is a conflict.
            with contextlib.suppress(Exception):
                updates.append(twin.export())
    return updates, agreed.keys() - twins.known.keys()


def _lend() -> tuple[set[bytes], bytes | None, Update | None] | None:
    """The figures that are open here, and the current one."""
    if not _may_use_pyplot():
        return None
    if not (now_open := [twins.of(each.canvas.figure) for each in twins.managers().values()]):
        return set(), None, None
    try:
        update = None if now_open[-1].is_picture else now_open[-1].export()
    except Exception as error:
        message = f"the call uses pyplot, and your current figure cannot be sent: {error}"
        raise TransferError(message, "call plt.figure() first") from error
    return {each.key for each in now_open}, now_open[-1].key, update


def _take(updates: list[Update], opened: list[bytes], closed: list[bytes]) -> None:
    """The last of `opened` becomes the current figure."""
    taken = list(map(twins.take_from_worker, updates))
    if not _may_use_pyplot():
        return
    for twin in filter(None, map(twins.known.get, closed)):
        if twin.is_open:
            _registry().destroy_fig(twin.figure)
    for twin in filter(None, map(twins.known.get, opened)):
        _make_current(twin.figure)
    if any(each.is_open for each in taken):
        importlib.import_module("matplotlib.pyplot").draw_if_interactive()
