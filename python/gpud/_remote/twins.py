"""Keeps two copies of a matplotlib figure alike, in place, so that `fig` and `ax` stay valid.

Both sides know each artist by the same key. An update has the state of every artist, in which the
others are only keys. Artists travel with a call only in this way: links leave them out.
"""

from __future__ import annotations

import contextvars
import importlib
import io
import os
import pickle
import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from gpud._adapters import Recipe
from gpud._adapters.protocols import gpus_of_receiver
from gpud._pickling.pickling import Pickler
from gpud._system.errors import Conflict

REGISTRY = "matplotlib._pylab_helpers"
#: An artist's ties to its own process.
_OWN = ("stale_callback", "canvas", "_canvas_callbacks", "number", "_number", "show")
_loading: contextvars.ContextVar[dict[bytes, Any]] = contextvars.ContextVar("artists")
#: Each is kept by its figure.
known: weakref.WeakValueDictionary[bytes, Twin] = weakref.WeakValueDictionary()
_taking = threading.RLock()
#: In a worker: is told of each figure that has come with a call, and whether pyplot has it open.
on_arrival: list[Callable[[Twin, bool], None]] = []


class Version(NamedTuple):
    """Who last changed a figure, and when."""

    process: int
    time: int

    @classmethod
    def new(cls) -> Version:
        return cls(os.getpid(), time.monotonic_ns())


class Update(NamedTuple):
    key: bytes
    #: The class of each artist, by key. The figure is first.
    classes: dict[bytes, type]
    states: bytes
    version: Version
    #: From a worker: the caller's version, which it has changed.
    base: Version | None
    is_open: bool
    is_picture: bool = False


class _Changes:
    """An artist's callback, in front of the one that it had."""

    def __init__(self, twin: Twin, before: Callable[..., None] | None) -> None:
        self.twin, self._before = twin, before

    def __call__(self, *args: object) -> None:
        self.twin.version = Version.new()
        if self._before is not None:
            self._before(*args)

    def recall(self) -> None:
        """It is parked with the figure, and so tells a new worker of the twin."""
        known[self.twin.key] = self.twin


class Twin:
    def __init__(self, key: bytes, figure: Any = None) -> None:
        self.key, self.version = key, Version.new()
        #: Whether this side has only a picture of a figure that cannot be pickled.
        self.is_picture = False
        self.artists: dict[bytes, Any] = {} if figure is None else {key: figure}
        #: In a worker: the caller that has the figure too, and the version that both last had.
        self.caller: bytes | None = None
        self.agreed: Version | None = None
        #: In a worker: whether pyplot had it open here then.
        self.was_open = False

    @property
    def figure(self) -> Any:
        return self.artists[self.key]

    @property
    def is_open(self) -> bool:
        return id(self.figure) in managers()

    @property
    def has_news(self) -> bool:
        """In a worker: whether its caller lacks a change."""
        return self.agreed not in (None, self.version)

    def _watch(self) -> None:
        known[self.key] = self
        for artist in self.artists.values():
            # Artists tell their parents of a change, but not once they have been pickled.
            before = artist.stale_callback
            if before is None or (artist is self.figure and not isinstance(before, _Changes)):
                artist.stale_callback = _Changes(self, before)

    def export(self) -> Update:
        known = {id(each): key for key, each in self.artists.items()}
        found = {id(each): each for each in (self.figure, *self.figure.findobj())}
        keys = {own: known.get(own) or os.urandom(8) for own in found}
        self.artists = {keys[own]: each for own, each in found.items()}
        pickler = Pickler(in_band=True)
        pickler.referenced, pickler.refer = keys, lambda each: (_artist, (keys[id(each)],))
        states = pickler.pickle([_state(each) for each in found.values()])
        classes = {key: type(each) for key, each in self.artists.items()}
        self._watch()
        stream = b"".join(states.stream)
        return Update(self.key, classes, stream, self.version, self.agreed, self.is_open)

    def export_or_draw(self) -> Update:
        """A picture of the figure can still be shown and saved."""
        try:
            return self.export()
        except Exception:
            drawn = Twin(self.key, _picture(self.figure)).export()
            self._watch()
            return drawn._replace(version=self.version, base=self.agreed, is_picture=True)

    def update(self, update: Update) -> None:
        artists = {
            key: self.artists[key] if key in self.artists else object.__new__(cls)
            for key, cls in update.classes.items()
        }
        outer = _loading.set(artists)
        try:
            states = pickle.loads(update.states)
        finally:
            _loading.reset(outer)
        # The figure last, since it uses its parts as it loads.
        for artist, state in reversed(list(zip(artists.values(), states, strict=True))):
            own = {name: value for name, value in vars(artist).items() if name in _OWN}
            if hasattr(artist, "__setstate__"):
                artist.__setstate__(state)
            else:
                artist.__dict__ = state
            vars(artist).update(own)
        self.artists, self.is_picture = artists, update.is_picture
        for artist in artists.values():
            if hasattr(artist, "get_clim"):
                _connect_colours(artist)
        self._watch()
        self.version = update.version


def managers() -> dict[int, Any]:
    """pyplot's open figures by id, with the current one last."""
    found = sys.modules[REGISTRY].Gcf.figs.values() if REGISTRY in sys.modules else ()
    return {id(each.canvas.figure): each for each in found}


def of(figure: Any) -> Twin:
    if isinstance(changes := figure.stale_callback, _Changes):
        return changes.twin
    return Twin(os.urandom(8), figure)


def take_from_worker(update: Update) -> Twin:
    with _taking:
        if (twin := known.get(update.key)) is None:
            (twin := Twin(update.key)).update(update)
        elif update.version.process == twin.version.process:
            # One call can send a figure twice: as a part of its result, and as it ends.
            if update.version.time > twin.version.time:
                twin.update(update)
        elif update.version != update.base:
            if twin.version != update.base and not twin.is_picture:
                raise Conflict(
                    "a figure was changed both by this call and, meanwhile, here or by another",
                    "draw from the main thread, or have each call make a figure of its own",
                )
            twin.update(update)
        return twin


def take_from_caller(update: Update) -> Twin:
    twin = known.get(update.key) or Twin(update.key)
    if not twin.has_news:
        twin.update(update)
        twin.agreed = twin.version
    return twin


def reduce(artist: Any, pickler: Pickler) -> Any:
    """Pickles an artist as that part of the receiver's twin of its figure."""
    # Its own figure may be a subfigure.
    if (figure := getattr(artist.figure, "figure", None)) is None:
        # One that is in no figure is its own, unless it points into one, as a connecting line does.
        if any(hasattr(type(each), "findobj") and each.figure for each in vars(artist).values()):
            return NotImplemented
        figure = artist
    if (Twin, id(figure)) not in pickler.scratch:
        if (twin := of(figure)).is_picture:
            return NotImplemented
        arrival = Recipe(_arrive, (twin.export(),))
        keys = {id(each): key for key, each in twin.artists.items()}
        pickler.scratch[Twin, id(figure)] = arrival, keys
        if pickler.home is not None and twin.agreed is None:
            twin.caller, twin.agreed = pickler.home, twin.version
    arrival, keys = pickler.scratch[Twin, id(figure)]
    return (_part, (arrival, keys[id(artist)])) if id(artist) in keys else NotImplemented


def _arrive(update: Update) -> Twin:
    if gpus_of_receiver() is None:
        return take_from_worker(update)
    twin = take_from_caller(update)
    for notify in on_arrival:
        notify(twin, update.is_open)
    return twin


def _part(twin: Twin, key: bytes) -> Any:
    return twin.artists[key]


def _connect_colours(image: Any) -> None:
    """A pickle drops the callbacks by which new limits reach an image and its colour bar."""
    # Before matplotlib 3.10, the image holds the norm itself.
    holder = getattr(image, "_colorizer", image)
    holder._id_norm = holder.norm.callbacks.connect("changed", holder.changed)
    if holder is not image:
        image._id_colorizer = holder.callbacks.connect("changed", image.changed)
    if image.colorbar is not None:
        image.colorbar_cid = image.callbacks.connect("changed", image.colorbar.update_normal)


def _state(artist: Any) -> dict[str, Any]:
    left_out = ("_restore_to_pylab", "show")
    return {name: value for name, value in artist.__getstate__().items() if name not in left_out}


def _artist(key: bytes) -> Any:
    return _loading.get()[key]


def _picture(figure: Any) -> Any:
    figure.savefig(
        file := io.BytesIO(), format="png", dpi=figure.dpi, bbox_inches=figure.bbox_inches
    )
    file.seek(0)
    made = importlib.import_module("matplotlib.figure").Figure(figure.get_size_inches(), figure.dpi)
    axes = made.add_axes((0, 0, 1, 1))
    axes.imshow(importlib.import_module("matplotlib.image").imread(file), aspect="auto")
    axes.set_axis_off()
    return made
