"""What users depend on, as facts of one line each. A change breaks them if a fact stops being true.

`python tests/compat/surface.py` adds to baseline.txt those of today's facts that the user docs
show. It never removes one.
"""

import dataclasses
import enum
import importlib
import inspect
import pkgutil
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import gpud
from google.protobuf import descriptor_pb2
from gpud._client.binary import find_binary

BASELINE = Path(__file__).with_name("baseline.txt")
ROOT = Path(__file__).parents[2]
PROTO = ROOT / "proto"
DEVELOPER_DOCS = ("architecture.md", "testing.md")
Field, Parameter = descriptor_pb2.FieldDescriptorProto, inspect.Parameter
#: The one kind of fact that is not compared as text: a call may come to need fewer parameters.
NEEDS = " needs only"


def schema(folder):
    files = [path.relative_to(folder) for path in folder.rglob("*.proto")]
    with tempfile.NamedTemporaryFile() as out:
        protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I.", f"-o{out.name}", *files]
        subprocess.run(protoc, cwd=folder, check=True)
        return descriptor_pb2.FileDescriptorSet.FromString(out.read()).file


def proto_facts(files):
    for file in files:
        yield from _scope(file.package, file.message_type, file.enum_type)
        for service in file.service:
            for call in service.method:
                takes = "stream " * call.client_streaming + call.input_type[1:]
                gives = "stream " * call.server_streaming + call.output_type[1:]
                yield f"proto {file.package}.{service.name}/{call.name}({takes}) returns ({gives})"


def _scope(scope, messages, enums):
    for each in enums:
        yield from (f"proto {scope}.{each.name}.{v.name} = {v.number}" for v in each.value)
    for message in messages:
        name = f"{scope}.{message.name}"
        yield f"proto {name}" + " is a map entry" * message.options.map_entry
        yield from _scope(name, message.nested_type, message.enum_type)
        for field in message.field:
            kind = field.type_name[1:] or Field.Type.Name(field.type)[5:].lower()
            if field.label == Field.LABEL_REPEATED:
                kind = f"repeated {kind}"
            elif field.proto3_optional:
                kind = f"optional {kind}"
            elif field.HasField("oneof_index"):
                kind += f" in oneof {message.oneof_decl[field.oneof_index].name}"
            yield f"proto {name}.{field.name} = {field.number}: {kind}"


def public_modules():
    names = [each.name for each in pkgutil.iter_modules(gpud.__path__) if each.name[0] != "_"]
    return [gpud, *(importlib.import_module(f"gpud.{name}") for name in names)]


def python_facts(module):
    package = module.__name__.split(".")[0]

    def is_ours(value):
        return str(getattr(value, "__module__", "")).split(".")[0] == package

    exported = getattr(module, "__all__", [])
    found = [name for name, value in vars(module).items() if name[0] != "_" and is_ours(value)]
    # A module without `__all__` exports what it defines, and not what it imports.
    found = [name for name in found if exported or vars(module)[name].__module__ == module.__name__]
    for name in {*exported, *found}:
        path, value = f"python {module.__name__}.{name}", getattr(module, name)
        yield path
        if inspect.isclass(value):
            yield from _class(path, value, is_ours)
        elif inspect.isfunction(value):
            yield from _parameters(path, value)


def _class(path, cls, is_ours):
    for base in cls.__mro__[1:-1]:
        if not is_ours(base) or base.__name__[0] != "_":
            yield f"{path} is a {base.__name__}"
    for owner in filter(is_ours, cls.__mro__):
        for name in {*vars(owner), *inspect.get_annotations(owner)}:
            member = inspect.getattr_static(cls, name, None)
            is_method = inspect.isfunction(getattr(member, "__func__", member))
            # Which special methods a dataclass or an enum generates depends on the Python version.
            is_generated = dataclasses.is_dataclass(cls) or issubclass(cls, enum.Enum)
            is_special = name[:2] == "__" and is_method and not is_generated
            if name[0] == "_" and not (is_special and name not in ("__init__", "__annotate__")):
                continue
            yield f"{path}.{name}"
            if is_method and name[0] != "_":
                yield from _parameters(f"{path}.{name}", getattr(cls, name))
    # Records and errors are made by gpud, which may give them more fields.
    is_made_by_gpud = dataclasses.is_dataclass(cls) or issubclass(cls, BaseException)
    if is_ours(cls.__init__) and not is_made_by_gpud:
        yield from _parameters(path, cls.__init__)


def _parameters(path, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    needed = []
    for place, each in enumerate(parameters):
        name = f"#{place}" if each.kind == Parameter.POSITIONAL_ONLY else each.name
        if each.kind == Parameter.VAR_POSITIONAL:
            yield f"{path}() takes *args from #{place}"
        elif each.kind == Parameter.VAR_KEYWORD:
            yield f"{path}() takes **kwargs"
        else:
            if each.kind != Parameter.POSITIONAL_ONLY:
                yield f"{path}() takes {name}="
            if each.kind != Parameter.KEYWORD_ONLY:
                yield f"{path}() takes #{place}"
            if each.kind == Parameter.POSITIONAL_OR_KEYWORD:
                yield f"{path}() takes {name} as #{place}"
            if each.default is Parameter.empty:
                needed.append(name if each.kind == Parameter.KEYWORD_ONLY else f"#{place}")
            elif isinstance(each.default, int | float | str | None):
                yield f"{path}() has {name}={each.default!r}"
    yield " ".join([f"{path}(){NEEDS}", *needed])


def cli_help(words):
    return subprocess.check_output([find_binary(), *words, "-h"], text=True)


def cli_facts(read_help=cli_help, words=()):
    path, text = " ".join(["cli gpud", *words]), read_help(words)
    yield path
    for short, long, value in re.findall(r"(?m)^  (?:(-\w), |    )(--[\w-]+)( \[?<)?", text):
        yield from (f"{path} {flag}" + " VALUE" * bool(value) for flag in (short, long) if flag)
    for section in re.findall(r"(?ms)^Commands:\n(.*?)^$", text):
        for name in set(re.findall(r"(?m)^  (\S+)", section)) - {"help"}:
            yield from cli_facts(read_help, (*words, name))


def present():
    python = (fact for module in public_modules() for fact in python_facts(module))
    return {*proto_facts(schema(PROTO)), *python, *cli_facts()}


def user_docs(root=ROOT):
    pages = [root / "README.md", *sorted(root.glob("docs/**/*.md"))]
    return "\n".join(page.read_text() for page in pages if page.name not in DEVELOPER_DOCS)


def documented(facts, docs):
    """The facts whose names the docs show as code. Clients are built from all of the proto."""
    code = " ".join(re.findall(r"(?s)```.*?```|`[^`]+`", docs))
    shown = {*re.findall(r"[\w-]+", code), *re.findall(r"\w+", code), *re.findall(r"\w+\(", code)}
    return {fact for fact in facts if shown.issuperset(_names(fact))}


def _names(fact):
    """What the docs must show of a fact. They may show a field without naming its class."""
    kind, path, *rest = fact.split()
    if kind != "python":
        return [word for word in rest if word != "VALUE"] if kind == "cli" else []
    name = path.rpartition(".")[2]
    # Naming a class does not show that users may make one.
    name = name.removesuffix(")" if name[0].isupper() else "()")
    detail = re.match(r"(?:is a|takes|has) (\w+)", " ".join(rest))
    return [name, detail[1]] if detail else [name]


def broken(baseline, facts):
    """The facts of the baseline that no longer hold."""
    facts = set(facts)
    needs = dict(fact.split(NEEDS) for fact in facts if NEEDS in fact)

    def needs_less(fact):
        call, found, allowed = fact.partition(NEEDS)
        return found and call in needs and {*needs[call].split()} <= {*allowed.split()}

    return sorted(fact for fact in set(baseline) - facts if not needs_less(fact))


def extend(path, facts, docs):
    """Returns what is broken, in which case nothing is written."""
    baseline = set(path.read_text().splitlines() if path.exists() else ())
    if not (lost := broken(baseline, facts)):
        baseline |= documented(facts, docs)
        path.write_text("".join(f"{fact}\n" for fact in sorted(baseline)))
    return lost


if __name__ == "__main__":
    if lost := extend(BASELINE, present(), user_docs()):
        sys.exit("\n".join(["error: these no longer hold, so nothing was added:", *lost]))
