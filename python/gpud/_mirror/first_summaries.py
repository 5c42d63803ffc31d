"""Lets a worker check its import of a module against a client that may have gone by then.

`first_values` asks the client for whatever differs. A summary can only show that nothing does.
"""

from __future__ import annotations

import pickle
from typing import Any

from gpud._mirror import outlines, own_modules
from gpud._mirror.own_modules import OwnModule
from gpud._mirror.survey import survey
from gpud._mirror.variables import ABSENT, Path

#: By module: which run of its code was summed up, and the summary.
_made: dict[str, tuple[int, bytes | None]] = {}
#: For a module whose summary cannot be made. Nothing agrees with it.
_UNKNOWN = b""


def of_all() -> dict[str, bytes]:
    """In the client. Modules that have nothing to compare are left out."""
    with survey.lock:
        for name, own in own_modules.known.items():
            if name not in _made or _made[name][0] != own.number:
                _made[name] = own.number, _summary(own)
        return {name: found for name, (_, found) in _made.items() if found is not None}


def _summary(own: OwnModule) -> bytes | None:
    try:
        fingerprints = {
            path: noted.fingerprint
            for path, sight in own.first.walk()
            if (noted := sight.stamp or sight.large)
            if sight.obj is not ABSENT and not noted.has_changed()
        }
        outline: dict[Path, object] = {}
        for root, how, _ in pickle.loads(own.packed_start):
            if how == "compare" and (sight := own.first.at(root)):
                outline |= outlines.of(sight, root)
        return pickle.dumps((fingerprints, outline)) if fingerprints or outline else None
    except Exception:
        return _UNKNOWN


def agrees(summary: bytes | None, found: dict[Path, Any], is_outline: bool) -> bool:
    """In a worker: whether its import has given these fingerprints, or this outline, there too."""
    if not summary:
        return summary is None
    fingerprints, outline = pickle.loads(summary)
    if is_outline:
        return all(found.get(path) == label for path, label in outline.items())
    pairs = ((ours, found.get(path)) for path, ours in fingerprints.items())
    # As in `first_values.contents`, a value of another type is the worker's own choice.
    return not any(a and b and a != b and a[0] == b[0] for a, b in pairs)
