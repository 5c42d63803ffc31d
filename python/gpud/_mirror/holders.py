"""Sorts the objects in a module's variables by how what they hold is read."""

from __future__ import annotations

import enum
import math
import sys
import types
from collections.abc import Collection
from typing import Any

from gpud._links import kinds
from gpud._links.kinds import Way
from gpud._links.link import changeable, children
from gpud._mirror import cached, stamps, variables
from gpud._mirror.watch import Watch, base_of
from gpud._remote import weak_proxies
from gpud._system import origins

PLAIN = (dict, list, set)
_RECORDS = ("argparse", "configparser", "types")


def items_of(container: Any) -> Any:
    """A dict or a list of what it holds."""
    base = base_of(container)
    return dict(dict.items(container)) if base is dict else list(base.__iter__(container))


def is_temporary(obj: Any) -> bool:
    """Whether it is a file or a folder that `tempfile` has named."""
    return type(obj).__module__ == "tempfile" and "name" in variables.attributes(obj)


def is_open(obj: Any, module: str) -> bool:
    """Whether it is the user's own object or class, or a plain record."""
    cls = type(obj)
    if issubclass(cls, enum.Enum | enum.EnumMeta) or hasattr(cls, "_gpud_reduce_"):
        return False
    if issubclass(cls, type):
        return bool(obj.__module__ == module)
    home = str(cls.__module__)
    is_record = home in _RECORDS or home == "__main__" or issubclass(cls, dict)
    return is_record or origins.is_users(variables.attributes(sys.modules.get(home)))


def is_librarys(obj: Any) -> bool:
    """Whether it is a library's object, and not a logger or another part of the process."""
    home = str(type(obj).__module__)
    is_service = home.partition(".")[0] in sys.stdlib_module_names or origins.is_of_the_process(
        home
    )
    return (home == "collections" or not is_service) and kinds.of(type(obj)).way is Way.OPEN


def has_content(obj: Any) -> bool:
    kind = kinds.of(type(obj))
    # An SQLite connection can be called.
    is_code = callable(obj) and not hasattr(type(obj), "close")
    return kind.way is Way.ARRAY or (kind.way is Way.CLOSED and (kind.is_sealed or not is_code))


def is_only_an_iterator(cls: type) -> bool:
    """A cursor or a file is more than that."""
    return hasattr(cls, "__next__") and all(
        name.startswith("_") or hasattr(types.GeneratorType, name) for name in dir(cls)
    )


def watch_attributes(obj: Any, watch: Watch) -> dict[str, Any]:
    watch.add_attributes(obj, own := variables.attributes(obj))
    members = dict(variables.members_of(obj))
    for name in members.keys() - own.keys():
        watch.add_attribute(obj, name)
    return {k: v for k, v in members.items() if variables.is_public(k) or cached.is_followed(v)}


def holds_model(value: object, known: Collection[int] = ()) -> bool:
    pending, seen = changeable([value]), set()
    for obj in pending:
        if id(obj) not in seen and id(obj) not in known and not weak_proxies.is_one(obj):
            if kinds.is_model(obj):
                return True
            seen.add(id(obj))
            pending += changeable(children(obj, kinds.of(type(obj))))
    return False


def parts_of(roots: list[Any], most: float = math.inf) -> dict[int, Any]:
    found: dict[int, Any] = {}
    pending = changeable(roots)
    for obj in pending:
        if id(obj) not in found and len(found) < most:
            found[id(obj)] = obj
            pending += changeable(children(obj, kinds.of(type(obj))))
    return found


def summary(model: Any) -> list[object]:
    """Its `weights`, its layers' classes, and the buffers that it would save. Empty with no weight.

    Other attributes are left out, since calls set those as they go.
    """
    if not (found := weights(model)):
        return found
    for layer in filter(kinds.is_model, parts_of([model]).values()):
        if "_buffers" in (own := variables.attributes(layer)):
            caches = own.get("_non_persistent_buffers_set", ())
            saved = (
                e for name, e in own["_buffers"].items() if name not in caches and e is not None
            )
            found += type(layer).__name__, *(e and e.fingerprint for e in map(stamps.of, saved))
    return found


def weights(model: Any) -> list[object]:
    """Checksums of them, which are alike in any process and on any device."""
    arrays = (each for each in parts_of([model]).values() if kinds.of(type(each)).array)
    return [stamp and stamp.fingerprint for stamp in map(stamps.of, filter(kinds.is_model, arrays))]
