"""Makes pyplot in a worker act as the caller's, so that a figure can be saved after the call.

When a call first uses pyplot, it gets the caller's current figure. When it ends, the caller gets
the figures that it has made or changed.
"""

from __future__ import annotations

import importlib
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from gpud._remote.twins import Twin, Update
from gpud._runtime import asking
from gpud._system import import_hooks
from gpud._system.errors import TransferError

_REGISTRY = "matplotlib._pylab_helpers"
#: Every function of pyplot that draws, or picks a figure, begins with one of these.
_ENTRANCES = ("get_active", "get_fig_manager", "get_all_fig_managers")


class _Shared:
    """In a worker: the figures that its caller has too."""

    def __init__(self) -> None:
        self.twins: dict[bytes, Twin] = {}
        self.changed: set[bytes] = set()
        #: Those that were open here when the two sides last agreed.
        self.open: set[bytes] = set()
        #: Whether the caller takes figures. None until this call uses pyplot.
        self.is_wanted: bool | None = None

    def follow(self, twin: Twin) -> None:
        self.twins[twin.key] = twin
        self.changed.discard(twin.key)
        for artist in twin.artists.values():
            # Artists tell their parents of a change, but not once they have been pickled.
            if artist.stale_callback is None or artist is twin.figure:
                artist.stale_callback = _Changes(twin)


_shared = _Shared()


class _Changes:
    """An artist's callback. It is parked with the figure, and so tells a new worker of the twin."""

    def __init__(self, twin: Twin) -> None:
        self.twin = twin

    def __call__(self, *_: object) -> None:
        _shared.twins[self.twin.key] = self.twin
        _shared.changed.add(self.twin.key)


def install() -> None:
    import_hooks.when_imported(_REGISTRY, _watch_entrances)


def _registry() -> Any:
    return sys.modules[_REGISTRY].Gcf


def _watch_entrances() -> None:
    for name in _ENTRANCES:
        setattr(_registry(), name, staticmethod(_after_borrowing(getattr(_registry(), name))))


def _after_borrowing(entrance: Callable[..., Any]) -> Callable[..., Any]:
    def enter(*args: Any) -> Any:
        if _shared.is_wanted is None and asking.caller is not None:
            _borrow()
        return entrance(*args)

    return enter


def _managers() -> dict[int, Any]:
    """pyplot's open figures by id, with the current one last."""
    return {id(each.canvas.figure): each for each in _registry().figs.values()}


def _borrow() -> None:
    _shared.is_wanted = False
    for manager in _managers().values():
        if isinstance(changes := manager.canvas.figure.stale_callback, _Changes):
            _shared.twins[changes.twin.key] = changes.twin
    if (answer := asking.ask(_lend, set(_shared.twins), _shared.changed)) is None:
        return
    _shared.is_wanted = True
    still_open, current, update = answer
    for key in _shared.twins.keys() - still_open:
        _registry().destroy_fig(_forget(key))
    _shared.changed &= still_open
    _shared.open &= still_open
    if current is not None:
        twin = _shared.twins.get(current) or Twin(current)
        if update is not None:
            twin.update(update)
        is_changed = current in _shared.changed
        _make_current(twin.figure)
        _shared.follow(twin)
        _shared.changed |= {current} if is_changed else set()
        _shared.open.add(current)


def hand_over() -> None:
    """Call it as a call ends."""
    if _shared.is_wanted is None and not _shared.changed:
        return
    try:
        if _shared.is_wanted is None:
            _borrow()
        if _shared.is_wanted:
            _hand_over()
    finally:
        _shared.is_wanted = None
        _shared.changed.clear()


def _hand_over() -> None:
    managers = _managers()
    by_figure = {id(twin.figure): twin for twin in _shared.twins.values()}
    new = [
        Twin(os.urandom(8), m.canvas.figure) for own, m in managers.items() if own not in by_figure
    ]
    by_figure |= {id(twin.figure): twin for twin in new}
    now_open = [by_figure[own].key for own in managers]
    closed = _shared.open.difference(now_open)
    sent = [*(_shared.twins[key] for key in _shared.changed), *new]
    updates = {twin.key: twin.export_or_draw() for twin in sent}
    if updates or closed or now_open:
        asking.ask(_take, updates, closed, now_open[-1:])
    for twin in sent:
        _shared.follow(twin)
    for key in closed:
        _forget(key)
    _shared.open = set(now_open)


def _forget(key: bytes) -> Any:
    twin = _shared.twins.pop(key)
    for artist in twin.artists.values():
        if isinstance(artist.stale_callback, _Changes):
            artist.stale_callback = None
    return twin.figure


def close_shared() -> None:
    """Closes here what the caller has, which a notebook would otherwise show twice."""
    while _shared.open:
        _registry().destroy_fig(_shared.twins[_shared.open.pop()].figure)


def _make_current(figure: Any) -> None:
    if (manager := _managers().get(id(figure))) is None:
        pyplot = importlib.import_module("matplotlib.pyplot")
        number = max(_registry().figs, default=0) + 1
        manager = pyplot._get_backend_mod().new_figure_manager_given_figure(number, figure)
        vars(figure)["number"] = number  # before matplotlib 3.10, nothing else sets it
        _registry()._set_new_active_manager(manager)
    _registry().set_active(manager)


# The rest runs in the client. A twin is kept on its figure's manager, and so goes when that closes.
def _twins_on(figure: Any) -> dict[bytes, Twin]:
    """One for each worker that has the figure."""
    twins: dict[bytes, Twin] = vars(_managers()[id(figure)]).setdefault("_gpud_twins", {})
    return twins


def _open_twins() -> dict[bytes, Twin]:
    figures = [each.canvas.figure for each in _managers().values()]
    return {key: twin for figure in figures for key, twin in _twins_on(figure).items()}


def _lend(known: set[bytes], changed: set[bytes]) -> tuple[set[bytes], Any, Update | None] | None:
    """Which of the worker's figures are still open here, and the current figure."""
    # pyplot is for one thread, and the trials of a sweep must not draw on each other's figures.
    if threading.current_thread() is not threading.main_thread():
        return None
    if _REGISTRY not in sys.modules or (manager := _registry().get_active()) is None:
        return set(), None, None
    twins = _twins_on(manager.canvas.figure)
    key = next(iter(known.intersection(twins)), None) or os.urandom(8)
    twin = twins.setdefault(key, Twin(key, manager.canvas.figure))
    try:
        update = None if key in changed or twin.is_picture else twin.export()
    except Exception as error:
        message = f"the call uses pyplot, and your current figure cannot be sent: {error}"
        raise TransferError(message, "call plt.figure() first") from error
    return known.intersection(_open_twins()), key, update


def _take(updates: dict[bytes, Update], closed: set[bytes], current: list[bytes]) -> None:
    pyplot = importlib.import_module("matplotlib.pyplot")
    twins = _open_twins()
    for key, update in updates.items():
        is_new = key not in twins
        twins.setdefault(key, Twin(key)).update(update)
        if is_new:
            _make_current(twins[key].figure)
            _twins_on(twins[key].figure)[key] = twins[key]
        pyplot.draw_if_interactive()
    for key in closed & twins.keys():
        _registry().destroy_fig(twins[key].figure)
    for key in twins.keys() & current:
        _make_current(twins[key].figure)
