"""Keeps two copies of a matplotlib figure alike, in place, so that `fig` and `ax` stay valid.

Both sides know each artist by the same key. An update has the state of every artist, in which the
others are only keys.
"""

from __future__ import annotations

import contextvars
import importlib
import io
import os
import pickle
from typing import Any, NamedTuple

from gpud._pickling.pickling import Pickler

#: An artist's ties to its own process.
_OWN = ("stale_callback", "canvas", "_canvas_callbacks", "number", "_number", "show")
_loading: contextvars.ContextVar[dict[bytes, Any]] = contextvars.ContextVar("artists")


class Update(NamedTuple):
    #: The class of each artist, by key. The figure is first.
    classes: dict[bytes, type]
    states: bytes
    is_picture: bool = False


class Twin:
    def __init__(self, key: bytes, figure: Any = None) -> None:
        self.key = key
        #: Whether this side has only a picture of a figure that cannot be pickled.
        self.is_picture = False
        self.artists: dict[bytes, Any] = {} if figure is None else {key: figure}

    @property
    def figure(self) -> Any:
        return self.artists[self.key]

    def export(self) -> Update:
        known = {id(each): key for key, each in self.artists.items()}
        found = {id(each): each for each in (self.figure, *self.figure.findobj())}
        keys = {own: known.get(own) or os.urandom(8) for own in found}
        self.artists = {keys[own]: each for own, each in found.items()}
        pickler = Pickler(in_band=True)
        pickler.referenced, pickler.refer = keys, lambda each: (_artist, (keys[id(each)],))
        states = pickler.pickle([_state(each) for each in found.values()])
        classes = {key: type(each) for key, each in self.artists.items()}
        return Update(classes, b"".join(states.stream))

    def export_or_draw(self) -> Update:
        """A picture of the figure can still be shown and saved."""
        try:
            return self.export()
        except Exception:
            return Twin(self.key, _picture(self.figure)).export()._replace(is_picture=True)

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
