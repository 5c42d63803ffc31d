"""Finds the `gpud` executable that was installed with this package."""

from __future__ import annotations

import os
import sysconfig
from pathlib import Path

from gpud._system.errors import DaemonError
from gpud._system.origins import SITE_FOLDERS

REINSTALL = "run `pip install --force-reinstall` with the path of gpud's wheel or source"


def find_binary() -> str:
    """The binary's path. PATH is not searched: an unrelated GPU monitor has the same name."""
    if chosen := os.environ.get("GPUD_BINARY"):
        return chosen
    site = Path(__file__).parents[2]
    # In a prefix (a virtualenv, or ~/.local), after `pip install --target`, or as an editable.
    prefix = [site.parents[2] / "bin"] if site.name in SITE_FOLDERS else []
    for directory in (*prefix, site / "bin", Path(sysconfig.get_path("scripts"))):
        if os.access(directory / "gpud", os.X_OK):
            return str(directory / "gpud")
    raise DaemonError(
        f"the gpud executable is missing from the installation at {site}",
        f"{REINSTALL}, or set GPUD_BINARY to the executable",
    )
