"""Decides what a place holds once calls side by side have each put a model there."""

from __future__ import annotations

from gpud._links import globals as shared_globals
from gpud._links.absent import Absent
from gpud._links.link import MISSING
from gpud._mirror import first_use, holders
from gpud._mirror.places import Place


def are_rivals(ours: object, theirs: object) -> bool:
    """`ours` may be the placeholder for two earlier ones."""
    return (type(ours) is Absent or holders.holds_model(ours)) and holders.holds_model(theirs)


def outcome(place: Place, ours: object, theirs: object) -> object:
    """MISSING if they conflict."""
    if not first_use.tested_first(place):
        # No call has needed another's, but which one local code would leave here is unknown.
        why = f"calls side by side have each assigned a model to {place.name}"
        return Absent(why, "have the calls return their models")
    is_alike = type(ours) is not Absent and holders.summary(ours) == holders.summary(theirs)
    return ours if is_alike else MISSING


def _of_a_global(name: str, ours: object, theirs: object) -> object:
    place = Place("global", None, (name,))
    return outcome(place, ours, theirs) if are_rivals(ours, theirs) else MISSING


shared_globals.outcome = _of_a_global
