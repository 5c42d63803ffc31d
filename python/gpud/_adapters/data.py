"""Libraries of tables, images and sparse matrices, whose values are returned as copies."""

from __future__ import annotations

from gpud._adapters import Adapter

_NAMES = {
    *("NDFrame", "Index", "ExtensionArray", "ExtensionDtype", "Interval", "Period", "NAType"),
    *("DataFrame", "Series"),
    *("_spbase", "spmatrix"),
    "Image",
}


class Data(Adapter):
    def is_data(self, cls: type) -> bool:
        return any(base.__name__ in _NAMES for base in cls.__mro__)


ADAPTER = Data()
