"""Has workers return tables, images and sparse matrices as copies, and not as proxies."""

from __future__ import annotations

import pickle
import sys
import zlib
from collections.abc import Iterable
from typing import Any

from gpud._adapters import Adapter

#: Comparing a larger table would slow every call while it is held, so pandas tells of its changes.
_MOST_CELLS = 1_000_000
_NAMES = {
    *("NDFrame", "Index", "ExtensionArray", "ExtensionDtype", "Interval", "Period", "NAType"),
    *("DataFrame", "Series"),
    *("_spbase", "spmatrix"),
    "Image",
}


def _checksum(obj: Any) -> int:
    # Reading a sparse matrix may sort its entries in place, which is no change.
    if hasattr(obj, "sum_duplicates"):
        obj = obj.tocsr(copy=True)
        obj.sum_duplicates()
        obj = obj.shape, obj.data.tobytes(), obj.indices.tobytes(), obj.indptr.tobytes()
    elif hasattr(obj, "putpixel"):
        obj = obj.mode, obj.size, obj.getpalette(), repr(obj.info), obj.tobytes()
    return zlib.crc32(pickle.dumps(obj, 5))


def copies_on_write() -> bool:
    pandas = sys.modules["pandas"]
    major = int(pandas.__version__.partition(".")[0])
    return major > 2 or (major == 2 and pandas.options.mode.copy_on_write is True)


def _labels(table: Any) -> str:
    """What `equals` leaves out."""
    name = table.name if table.ndim == 1 else None
    return repr((name, [axis.names for axis in table.axes], table.attrs))


def _parts(table: Any) -> list[object]:
    return [*table.axes, *(block.values for block in table._mgr.blocks)]


class Data(Adapter):
    def is_data(self, cls: type) -> bool:
        return any(base.__name__ in _NAMES for base in cls.__mro__)

    def snapshot(self, obj: Any) -> object:
        if not hasattr(obj, "iloc"):
            is_mutable = hasattr(obj, "putpixel") or hasattr(obj, "__setitem__")
            return _checksum(obj) if is_mutable else None
        if obj.size <= _MOST_CELLS or not copies_on_write():
            return obj.copy(), _labels(obj), None
        # While a shallow copy is alive, a write gives the table new parts.
        return obj.copy(deep=False), _labels(obj), _parts(obj)

    def edit_since(self, obj: Any, snapshot: Any) -> str | None:
        if isinstance(snapshot, int):
            return None if _checksum(obj) == snapshot else "overwrite"
        table, labels, parts = snapshot
        is_untouched = parts is not None and [*map(id, parts)] == [*map(id, _parts(obj))]
        is_same = labels == _labels(obj) and (is_untouched or obj.equals(table))
        return None if is_same else "overwrite"

    def overwrite(self, target: Any, source: Any) -> None:
        if hasattr(target, "__setstate__"):
            target.__setstate__(source.__getstate__())
        else:
            vars(target).update(vars(source))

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
