"""Keeps a worker on the code that it began with, even if gpud is upgraded under it.

A worker imports most of gpud late, when it is first asked to park or to report. It must still be
able to do so after those files have been replaced.
"""

from __future__ import annotations

import contextlib
import os
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType

from gpud._system.origins import PACKAGE

#: By module: its file, and the file's contents when this process started.
_sources: dict[str, tuple[Path, bytes]] = {}


def remember() -> None:
    for path in Path(PACKAGE).rglob("*.py"):
        name = "gpud." + str(path).removeprefix(PACKAGE).removesuffix(".py").replace(os.sep, ".")
        if (name := name.removesuffix(".__init__")) not in sys.modules:
            _sources[name] = path, path.read_bytes()
    sys.meta_path.insert(0, _Finder())


def files() -> list[str]:
    return [str(path) for path, _ in _sources.values()]


class _Finder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in _sources:
            return None
        file = str(_sources[name][0])
        return spec_from_file_location(name, file, loader=_Loader(name, file))


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType | None:
        path, source = _sources[fullname]
        with contextlib.suppress(OSError):
            if path.read_bytes() == source:
                # The file is unchanged, so the usual loader can use its cached bytecode.
                return super().get_code(fullname)
        return compile(source, path, "exec", dont_inherit=True)
