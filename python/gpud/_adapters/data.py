"""Has workers return tables, images and sparse matrices as copies, and not as proxies."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

from gpud._adapters import Adapter

#: Edits to a larger table are not tracked: comparing it would slow every call while it is held.
_MOST_CELLS = 1_000_000
_NAMES = {
    *("NDFrame", "Index", "ExtensionArray", "ExtensionDtype", "Interval", "Period", "NAType"),
    *("DataFrame", "Series"),
    *("_spbase", "spmatrix"),
    "Image",
}


class Data(Adapter):
    def is_data(self, cls: type) -> bool:
        return any(base.__name__ in _NAMES for base in cls.__mro__)

    def snapshot(self, obj: Any) -> object:
        if hasattr(obj, "equals") and hasattr(obj, "iloc") and obj.size <= _MOST_CELLS:
            return obj.copy()
        return None

    def edit_since(self, obj: Any, snapshot: Any) -> str | None:
        return None if obj.equals(snapshot) else "replace"

    def remember(self, saved: Iterable[Any]) -> object:
        """The blocks that pandas would copy before a write, since other tables share them."""
        tables = getattr(sys.modules.get("pandas.core.generic"), "NDFrame", ())
        return [
            (each, at)
            for each in saved
            if issubclass(type(each), tables)
            for at, block in enumerate(each._mgr.blocks)
            if hasattr(block, "refs") and block.refs.has_reference()
        ]

    def recall(self, remembered: Any) -> None:
        for table, at in remembered:
            # Anything that outlives the table makes the block count as shared.
            table._mgr.blocks[at].refs.add_index_reference(self)


ADAPTER = Data()
