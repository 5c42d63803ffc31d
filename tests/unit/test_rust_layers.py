"""The daemon's and the CLI's modules import only lower layers, and never each other in a circle.

A module may use what its parent defines, since a folder's `mod.rs` holds the types that its files
share. What the parent merely imports counts as coming from where it is defined.
"""

import graphlib
import re
from collections import defaultdict
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
#: Lowest first. Modules in one layer may not import each other. The crate's root is above them all.
LAYERS = {
    "daemon": [
        "base",
        "platform",
        "config",
        "ledger",
        "devices",
        "access",
        "workers",
        "store",
        "supervisor",
        "telemetry",
        "api",
        "server",
    ],
    "cli": ["output", "context", "commands bridge"],
}
TOKEN = re.compile(
    r"""
    //[^\n]* | /\*.*?\*/ | b?r(?P<hashes>\#*)".*?"(?P=hashes) | "(?:\\.|[^"\\])*" | '(?:\\.|[^'\\])'
    | pub\s*\([^)]*\) | (?P<code>\w+ | :: | \S)
    """,
    re.DOTALL | re.VERBOSE,
)


def read_tree(tokens, prefix=()):
    """Consumes `a::{b, c::d as e}`, and yields each path with the name that it gets."""
    if tokens[-1] == "{":
        while tokens.pop() != "}":
            if tokens[-1] != "}":
                yield from read_tree(tokens, prefix)
        return
    word = tokens.pop()
    path = prefix if word == "self" and prefix else (*prefix, word)
    if tokens[-1] == "::" and tokens[-2] != "<":
        tokens.pop()
        yield from read_tree(tokens, path)
    elif tokens[-1] == "as":
        tokens.pop()
        yield path, tokens.pop()
    else:
        yield path, path[-1]


def paths_in(source, module):
    """Yields each path from the crate's root, and its name if a top-level `use` gives it one."""
    tokens = [";", *reversed([m["code"] for m in TOKEN.finditer(source) if m["code"]])]
    # For each open brace, the module that the code in it belongs to.
    scopes = [module]
    while len(tokens) > 1:
        is_use = tokens[-1] == "use" and tokens[-2] != "<" and tokens.pop()
        if is_use or tokens[-1] in ("crate", "super"):
            for path, name in list(read_tree(tokens)):
                place = () if path[0] == "crate" else scopes[-1]
                for word in path:
                    if word == "super":
                        place = place[:-1]
                    elif word not in ("crate", "self"):
                        place = (*place, word)
                yield place, name if is_use and len(scopes) == 1 else None
        elif (word := tokens.pop()) == "mod" and tokens[-2] == "{":
            scopes.append((*scopes[-1], tokens.pop()))
            tokens.pop()
        elif word == "{":
            scopes.append(scopes[-1])
        elif word == "}":
            scopes.pop()


def violations(folder, layers):
    imports = {}
    for file in sorted(folder.rglob("*.rs")):
        module = file.relative_to(folder).with_suffix("").parts
        if module[-1] == "mod" or module in (("lib",), ("main",)):
            module = module[:-1]
        imports[module] = list(paths_in(file.read_text(), module))
    imported = {(*m, name): path for m in imports for path, name in imports[m] if m and name}
    rank = {name: at for at, layer in enumerate(layers) for name in layer.split()}
    found = {f"{m[0]} is in no layer" for m in imports if m and m[0] not in rank}
    siblings = defaultdict(set)
    for module in filter(None, imports):
        for path, _ in imports[module]:
            lower = [name for name in rank if rank[name] < rank.get(module[0], 0)]
            if not path or path[0] not in (module[0], *lower):
                found.add(f"{'::'.join(module)} imports {'::'.join(('crate', *path))}")
                continue
            depth = next((n for n in range(len(module)) if path[n : n + 1] != module[n : n + 1]), 0)
            source = imported.get(path[: depth + 1], path)[: depth + 1]
            if depth and source in imports and source != module[: depth + 1]:
                siblings[module[: depth + 1]].add(source)
    try:
        graphlib.TopologicalSorter(siblings).prepare()
    except graphlib.CycleError as error:
        found.add("a cycle: " + ", ".join(sorted({"::".join(each) for each in error.args[1]})))
    return sorted(found)


@pytest.mark.parametrize("crate", LAYERS)
def test_a_module_imports_only_lower_layers_and_is_in_no_cycle(crate):
    folder = ROOT / crate / "src"
    assert {each.name for each in folder.iterdir() if each.is_dir()} == {
        name for layer in LAYERS[crate] for name in layer.split()
    }
    assert violations(folder, LAYERS[crate]) == []


def check(folder, files):
    for name, source in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(source)
    return violations(folder, ["low", "left right", "high"])


@pytest.mark.parametrize(
    "source, path",
    [
        ("use crate::high::X;", "crate::high::X"),
        ("use crate::right;", "crate::right"),
        ("use crate::{low::{self, A},\n high::{b::X as Y,},};", "crate::high::b::X"),
        ("use {std::fs, crate::high};", "crate::high"),
        ("fn f() -> Vec<crate::high::X> {}", "crate::high::X"),
        ("fn f<'a>(c: &'a u8) { g('\"', crate::high::f::<u8>()) }", "crate::high::f"),
        ("use super::super::high::*;", "crate::high::*"),
        ("mod tests { fn f() {} use super::super::super::high; }", "crate::high"),
        ("mod tests {} fn f() { super::super::high::f() }", "crate::high::f"),
        ("use crate::ExportedByTheRoot;", "crate::ExportedByTheRoot"),
        ("use crate as root;", "crate"),
    ],
)
def test_every_way_to_name_a_higher_layer_is_caught(tmp_path, source, path):
    assert check(tmp_path, {"left/a.rs": source}) == [f"left::a imports {path}"]


def test_lower_layers_comments_and_strings_pass(tmp_path):
    source = """
        use crate::{left::B, low::A}; // crate::high
        pub(crate) const TEXT: [&str; 2] = ["\\" crate::high", r#"" crate::high"#];
        mod tests { use super::super::B; }
    """
    assert check(tmp_path, {"left/a.rs": source, "main.rs": "use crate::high;"}) == []


def test_a_module_outside_the_layers_is_caught(tmp_path):
    assert check(tmp_path, {"stray.rs": ""}) == ["stray is in no layer"]


@pytest.mark.parametrize("back", ["use super::a::A;", "use crate::low::{a};", "use super::A;"])
def test_a_cycle_within_a_layer_is_caught(tmp_path, back):
    files = {"low/mod.rs": "pub use a::A;", "low/a.rs": "use super::b::c;", "low/b/mod.rs": back}
    assert check(tmp_path, files) == ["a cycle: low::a, low::b"]
