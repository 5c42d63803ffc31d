"""A Python layer imports only lower ones, even for types and inside functions."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "python/gpud"
#: Lowest first.
LAYERS = [
    "_version",
    "_startup",
    "_system",
    "_wire",
    "_adapters",
    "_pickling",
    "_remote",
    "_links",
    "_mirror",
    "_runtime",
    "_memory",
    "_reclaim",
    "_training",
    "_snapshot",
    "_worker",
    "_client",
    "_self_test",
    "_sizing",
    "_notebook",
]
#: The package's own front, and what others import by name. No layer imports these.
TOP = ["__init__", "__main__", "_parking", "joblib"]


def imported_layers(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, "write imports in full"
            names = [f"{node.module}.{each.name}" for each in node.names]
        else:
            names = [each.name for each in node.names] if isinstance(node, ast.Import) else []
        for package, layer, *_ in (f"{name}.__init__".split(".") for name in names):
            if package == "gpud":
                yield layer


def upward(layer, source):
    allowed = LAYERS[: LAYERS.index(layer) + 1]
    return sorted(set(imported_layers(source)).difference(allowed))


def test_every_file_is_in_a_layer():
    found = {path.relative_to(PACKAGE).parts[0] for path in PACKAGE.rglob("*.py")}
    assert {name.removesuffix(".py") for name in found} == {*LAYERS, *TOP}


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_lower_ones(layer):
    files = [*PACKAGE.glob(f"{layer}.py"), *(PACKAGE / layer).rglob("*.py")]
    assert {str(path): found for path in files if (found := upward(layer, path.read_text()))} == {}


def test_the_kernels_front_imports_only_the_lowest_layers():
    source = "\n".join(path.read_text() for path in (ROOT / "python/gpud_kernel").glob("*.py"))
    assert upward("_wire", source.replace("from gpud._client.binary", "from binary")) == []


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("from gpud._system import proc", []),
        ("from gpud._client.api import learner", ["_client"]),
        ("from gpud import _system, _worker", ["_worker"]),
        ("if TYPE_CHECKING:\n    import gpud._remote.proxy", ["_remote"]),
        ("def late():\n    import gpud", ["__init__"]),
    ],
)
def test_each_way_to_import_is_seen(source, found):
    assert upward("_wire", source) == found
