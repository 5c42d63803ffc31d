"""Tells before each call, in a few microseconds, whether any of some containers has changed."""

from __future__ import annotations

import collections
import gc
import struct
import sys
import types
from collections.abc import Iterable
from typing import Any

from gpud._system import memory

_BASES = dict, list, set, collections.deque
#: In a dict, its version follows the header of every object and its length.
_VERSION_OFFSET = object.__basicsize__ + struct.calcsize("n")


def base_of(obj: object) -> Any:
    """The built-in container that it is based on, if any."""
    cls = type(obj)
    return next((each for each in _BASES if issubclass(cls, each)), tuple if cls is tuple else None)


def dict_of(members: Any) -> Any:
    """The dict behind what `vars` gives for a class."""
    return gc.get_referents(members)[0] if type(members) is types.MappingProxyType else members


def _version(members: dict[Any, Any]) -> memoryview:
    return memory.view(id(members) + _VERSION_OFFSET, 8, members)


def _dicts_have_versions() -> bool:
    members = dict_of(vars(probe := type("Probe", (), {"member": 0})))
    before = _version(members).tobytes()
    probe.member = 1  # type: ignore[attr-defined]
    return sys.version_info < (3, 14) and _version(members).tobytes() != before


HAS_VERSIONS = _dicts_have_versions()
#: Python 3.13 assigns an instance's attributes without a change to the version of its dict.
_INSTANCES_HAVE_VERSIONS = sys.version_info < (3, 13)


def version_of(members: Any) -> memoryview | None:
    """A live view of the counter that CPython up to 3.13 changes at every write to a dict."""
    members = dict_of(members)
    return _version(members) if HAS_VERSIONS and issubclass(type(members), dict) else None


class Watch:
    def __init__(self, parts: Iterable[Watch] = ()) -> None:
        self._versions: list[memoryview] = []
        self._marks = bytearray()
        #: Containers that have no version, and copies of them.
        self._live: list[Any] = []
        self._copies: list[Any] = []
        #: Containers of which only the length counts.
        self._sized: list[Any] = []
        self._sizes: list[int] = []
        #: Dicts of which only one entry counts, with its key and its value.
        self._dicts: list[Any] = []
        self._keys: list[Any] = []
        self._values: list[Any] = []
        #: Objects with an attribute that only `getattr` finds, with its name and its value.
        self._owners: list[Any] = []
        self._names: list[str] = []
        self._attributes: list[Any] = []
        #: What tells for itself whether it has changed.
        self.others: list[Any] = []
        for part in parts:
            self.include(part)

    def include(self, part: Watch) -> None:
        for name, own in vars(self).items():
            own += vars(part)[name]

    def add(self, container: Any, is_large: bool = False) -> None:
        """Watches a dict, a list or a set. If it is large, a change may show only in its length."""
        container = dict_of(container)
        if (version := version_of(container)) is not None:
            self._versions.append(version)
            self._marks += version
        elif is_large:
            self._sized.append(container)
            self._sizes.append(len(container))
        else:
            base = base_of(container)
            self._live.append(container)
            self._copies.append(
                base(container) if base is collections.deque else base.copy(container)
            )

    def add_attributes(self, owner: object, members: dict[str, Any]) -> None:
        """Watches an object's own dict."""
        if _INSTANCES_HAVE_VERSIONS or issubclass(type(owner), type):
            self.add(members)
        else:
            self.add_many([members])

    def add_many(self, containers: list[Any]) -> None:
        """The same for plain dicts, lists and sets. It is quicker to make, and slower to ask."""
        self._live += containers
        self._copies += [each.copy() for each in containers]

    def add_entries(self, members: Any, keys: Iterable[Any]) -> None:
        """Watches a dict for new entries, and for changes to these."""
        self.add(members := dict_of(members), is_large=True)
        for key in (
            () if HAS_VERSIONS and (_INSTANCES_HAVE_VERSIONS or "__spec__" in members) else keys
        ):
            self._dicts.append(members)
            self._keys.append(key)
            self._values.append(dict.get(members, key))

    def add_attribute(self, owner: object, name: str) -> None:
        self._owners.append(owner)
        self._names.append(name)
        self._attributes.append(getattr(owner, name))

    def has_changed(self) -> bool:
        # No loop in Python: this runs over hundreds of containers.
        try:
            return bool(
                b"".join(self._versions) != self._marks
                or self._live != self._copies
                or (self._sized and list(map(len, self._sized)) != self._sizes)
                or (self._dicts and list(map(dict.get, self._dicts, self._keys)) != self._values)
                or (
                    self._names
                    and list(map(getattr, self._owners, self._names)) != self._attributes
                )
                or (self.others and any(each.has_changed() for each in self.others))
            )
        except Exception:  # a new array cannot be compared with the old
            return True
