"""Writes python.md from the docstrings of gpud's public names. `make reference` runs it.

A docstring is Markdown, with two additions that keep it readable in `help()`. An indented block is
an example. A title that ends in a colon, with indented lines right below it, is a section.
"""

from __future__ import annotations

import ast
import functools
import inspect
import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PAGE = Path(__file__).with_name("python.md")
SOURCE = Path(__file__).parents[2] / "python"
CHAPTERS = {
    "Learners": "learner attach destroy destroy_all apply fetch push pull ref hide_gpus "
    "LearnerProxy Proxy",
    "Handles": "share Handle",
    "Isolated functions and sweeps": "isolated Isolated Executor joblib",
    "Parking and checkpoints": "park move checkpoint restore Parking Recovery Disk Lost",
    "Submitted calls": "submit wait cancel Future",
    "Memory": "memory predict estimate max_batch_size "
    "MemoryReport TensorInfo Holder LastCall Sample Estimate",
    "Status and receipts": "info status Receipt DeviceReceipt LearnerInfo Status Device "
    "HandleInfo UnmanagedProcess Wait Work",
    "Notebooks": "magics",
    "Errors": "Error InvalidRequest DaemonError NotAdmitted PermissionDenied NoSuchLearner "
    "LearnerDestroyed WorkerDied MemoryLimitExceeded RemoteError TransferError Conflict "
    "HandleReleased HostMemoryError Warning",
}
#: Each heading, and the file whose docstring it has. `gpud.joblib` would need joblib to import.
MODULES = {"joblib": ("gpud.joblib", "joblib.py"), "magics": ("%gpud", "_notebook/magic.py")}
#: The sections that list `name: meaning`.
LISTS = ("Args", "Attributes", "Raises", "Paths", "Environment variables", "Magics")


@functools.cache
def public() -> dict[str, Any]:
    """What gpud exports, and the classes that users only get from it."""
    import gpud
    from gpud._memory.report import Holder, LastCall, Sample, TensorInfo
    from gpud._remote.proxy import LearnerProxy

    found = {name: getattr(gpud, name) for name in gpud.__all__ if name != "__version__"}
    others = (gpud.Warning, LearnerProxy, Holder, LastCall, Sample, TensorInfo)
    return found | {each.__name__: each for each in others}


def is_ours(value: object) -> bool:
    return value.__module__.partition(".")[0] == "gpud"


def own_classes(cls: type) -> list[type]:
    """A class and its private bases. A public base has an entry of its own."""
    return [each for each in cls.__mro__ if each is cls or each.__name__.startswith("_")]


def members(cls: type) -> dict[str, Any]:
    """Its public methods and properties, without overrides that add nothing to be said."""
    foreign = [each for each in cls.__mro__ if not is_ours(each)]
    return {
        name: member
        for owner in own_classes(cls)
        for name, member in vars(owner).items()
        if name[0] != "_" and (inspect.isfunction(member) or isinstance(member, property))
        if member.__doc__ or not any(hasattr(base, name) for base in foreign)
    }


def entries(body: str) -> list[tuple[list[str], str]]:
    """The names and the meaning of each entry. A name may have a colon inside of `<...>`."""
    found = re.findall(r"(?m)^((?:<.*?>|[^\s<])(?:<.*?>|[^<\n])*?):\s(.*(?:\n .*)*)", body)
    return [(names.split(", "), " ".join(text.split())) for names, text in found]


def section(block: str) -> tuple[str, str] | None:
    title, _, body = block.partition(":\n    ")
    return (title, textwrap.dedent("    " + body)) if body and "\n" not in title else None


def prose(text: str) -> str:
    """Joins wrapped lines, since Markdown would take one that starts with `1.` for a list."""
    return re.sub(r"\n(?!- ) *", " ", text)


def markdown(docstring: str) -> str:
    parts = []
    # A blank line between two indented ones is inside an example.
    for block in re.findall(r"(?m)^ .*(?:\n+ .*)*|^.+(?:\n.+)*", inspect.cleandoc(docstring)):
        if block.startswith(" "):
            parts.append(f"```python\n{textwrap.dedent(block)}\n```")
        elif (found := section(block)) is None:
            parts.append(prose(block))
        else:
            title, body = found
            if title.startswith(LISTS):
                listed = [(", ".join(f"`{n}`" for n in names), to) for names, to in entries(body)]
                body = "\n".join(f"- {names}: {meaning}" for names, meaning in listed)
            parts += [f"**{title}**", prose(body)]
    return re.sub(r"docs/([\w-]+\.md)", r"[\1](../\1)", "\n\n".join(parts))


class Annotation(str):
    """Prints without quotes, and with its commas hidden from the split into parameters."""

    def __repr__(self) -> str:
        return self.replace(", ", ",\0")


def signature(name: str, function: Any) -> str:
    found = inspect.signature(function)
    own = [each for each in found.parameters.values() if each.name != "self"]
    text = str(inspect.Signature([p.replace(annotation=Annotation(p.annotation)) for p in own]))
    text = text[1:-1].replace("Ellipsis", "...").replace("'", '"')
    parameters = [each.replace("\0", " ") for each in text.split(", ")]
    result = "" if inspect.isclass(function) else f" -> {found.return_annotation}"
    if len(line := f"{name}({', '.join(parameters)}){result}") > 88:
        line = "".join([f"{name}(\n", *(f"    {each},\n" for each in parameters), f"){result}"])
    return f"```python\n{line}\n```"


def module_docstring(path: str) -> str:
    return ast.get_docstring(ast.parse((SOURCE / "gpud" / path).read_text())) or ""


def heading(name: str) -> str:
    if name in MODULES:
        return MODULES[name][0]
    return f"gpud.{name}" if hasattr(sys.modules["gpud"], name) else name


def describe(name: str) -> Iterator[str]:
    yield f"### `{heading(name)}`"
    if name in MODULES:
        yield markdown(module_docstring(MODULES[name][1]))
        return
    value = public()[name]
    if inspect.isfunction(value):
        yield signature(heading(name), value)
    elif issubclass(value, BaseException):
        bases = ", ".join(each.__name__ for each in value.__bases__)
        yield f"```python\nclass {name}({bases})\n```"
    elif "Args:" in value.__doc__:
        yield signature(heading(name), value)
    yield markdown(value.__doc__)
    described: dict[Any, str] = {}
    for attribute, member in members(value).items() if inspect.isclass(value) else ():
        yield f"#### `{name}.{attribute}`"
        if member in described:
            yield f"The same as `{described[member]}`."
            continue
        described[member] = attribute
        if inspect.isfunction(member):
            yield signature(attribute, member)
        yield markdown(member.__doc__)


def page() -> str:
    listed = " ".join(CHAPTERS.values()).split()
    if unlisted := public().keys() - listed:
        raise SystemExit(f"add {', '.join(sorted(unlisted))} to CHAPTERS in {__file__}")
    parts = [
        "# Python reference",
        "<!-- Generated from the docstrings by `make reference`. Edit those, and not this. -->",
        markdown(module_docstring("__init__.py")),
        " · ".join(f"[{each}](#{each.lower().replace(' ', '-')})" for each in CHAPTERS),
    ]
    for title, names in CHAPTERS.items():
        parts += [f"## {title}", *(part for name in names.split() for part in describe(name))]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    sys.path.insert(0, str(SOURCE))
    PAGE.write_text(page())
