"""Runs the front, as Jupyter does with `python -m gpud_kernel -f CONNECTION_FILE`."""

from __future__ import annotations

import argparse
import importlib.util
import sys

_MISSING = "gpud's kernel needs ipykernel 7 or later: run `pip install 'ipykernel>=7'`"


def main() -> None:
    parser = argparse.ArgumentParser("gpud_kernel", allow_abbrev=False)
    parser.add_argument("-f", "--f", dest="connection_file", required=True)
    parser.add_argument("--memory")
    parser.add_argument("--device")
    parser.add_argument("--recover")
    options, for_ipykernel = parser.parse_known_args()
    if importlib.util.find_spec("ipykernel") is None:
        sys.exit(_MISSING)
    # The front uses a few of gpud's lowest modules, and none of what its `__init__` imports.
    package = importlib.util.find_spec("gpud")
    assert package is not None
    sys.modules["gpud"] = importlib.util.module_from_spec(package)
    from gpud_kernel import program

    terms = {name: getattr(options, name) for name in ("memory", "device", "recover")}
    program.run(options.connection_file, terms, for_ipykernel)


if __name__ == "__main__":
    main()
