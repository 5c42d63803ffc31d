"""Nothing in baseline.txt is broken, each kind of break would be caught, and additions pass."""

import types

import pytest
import surface
from surface import BASELINE, broken


def test_nothing_that_was_released_is_broken():
    baseline = BASELINE.read_text().splitlines()
    assert {fact.split()[0] for fact in baseline} == {"proto", "python", "cli"}
    lost = broken(baseline, surface.present())
    advice = "restore them; to break one on purpose, delete its line from tests/compat/baseline.txt"
    assert not lost, "\n".join(["these no longer hold:", *lost, advice])


def changed(text, old, new):
    assert old in text
    return text.replace(old, new)


def judge(before, after, culprit):
    lost = broken(before, after)
    assert any(culprit in fact for fact in lost) if culprit else lost == []


@pytest.mark.parametrize(
    ("old", "new", "culprit"),
    [
        ("string version = 2;", "string version = 9;", "HelloRequest.version = 2"),
        ("string version = 2;", "bytes version = 2;", "HelloRequest.version = 2"),
        ("string version = 2;", "repeated string version = 2;", "HelloRequest.version = 2"),
        ("string version = 2;", "oneof o { string version = 2; }", "HelloRequest.version = 2"),
        ("string version = 2;", "string release = 2;", "HelloRequest.version = 2"),
        ("string version = 2;", "", "HelloRequest.version = 2"),
        ("optional string cgroup", "string cgroup", "Daemon.cgroup"),
        ("map<string, string> env", "map<string, bytes> env", "EnvEntry.value"),
        ("Wait wait =", "Parking wait =", "Learner.wait"),
        ("StopRequest", "HaltRequest", "gpud.v1.StopRequest"),
        ("TIE_KEPT = 4", "TIE_KEPT = 40", "TIE_KEPT"),
        ("TIE_KEPT = 4", "TIE_HELD = 4", "TIE_KEPT"),
        ("TIE_KEPT = 4;", "", "TIE_KEPT"),
        ("rpc Stop(StopRequest) returns (EndedLearners);", "", "Gpud/Stop"),
        ("returns (stream Chunk)", "returns (Chunk)", "Gpud/DownloadHandle"),
        ("(stream UploadRequest)", "(UploadRequest)", "Gpud/UploadHandle"),
        ("returns (Usage)", "returns (Status)", "Gpud/GetUsage"),
        ("package gpud.v1", "package gpud.v2", "Gpud/Hello"),
        ("message StopRequest {", "message New {} message StopRequest { bool now = 99;", None),
        ("TIE_KEPT = 4;", "TIE_KEPT = 4; TIE_NEW = 99;", None),
        ("rpc Stop(", "rpc New(StopRequest) returns (Daemon); rpc Stop(", None),
    ],
)
def test_a_change_to_the_schema(tmp_path, old, new, culprit):
    text = (surface.PROTO / "gpud/v1/gpud.proto").read_text()
    (tmp_path / "gpud.proto").write_text(changed(text, old, new))
    baseline = [fact for fact in BASELINE.read_text().splitlines() if fact.startswith("proto ")]
    judge(baseline, surface.proto_facts(surface.schema(tmp_path)), culprit)


PACKAGE = """
import dataclasses
__all__ = ["make", "Pool", "Gone", "Info"]
def make(model, size, /, name=None, seed=0, *rest, keep=False, **more): ...
class Pool:
    def __init__(self, workers=1): ...
    def submit(self, work): ...
    def __enter__(self): ...
    def _inner(self): ...
    @property
    def count(self): ...
class Gone(LookupError): ...
@dataclasses.dataclass
class Info:
    pid: int
"""


@pytest.mark.parametrize(
    ("old", "new", "culprit"),
    [
        ("make", "build", "sample.make"),
        ("name=None", "title=None", "takes name="),
        ("name=None, seed=0", "seed=0, name=None", "takes name as #2"),
        ("seed=0, *rest", "*rest, seed=0", "takes seed as #3"),
        ("/, name=None", "name=None, /", "takes name="),
        ("keep=False", "keep=True", "has keep=False"),
        ("keep=False", "keep", "needs only"),
        ("keep=False", "keep=False, owner", "needs only"),
        ("*rest", "*", "*args"),
        (", **more", "", "**kwargs"),
        ("workers=1", "count=1", "Pool() takes workers="),
        ("submit", "send", "Pool.submit"),
        ("self, work)", "self, work, when)", "submit() needs only"),
        ("__enter__", "enter", "Pool.__enter__"),
        ("def count", "def size", "Pool.count"),
        ("LookupError", "Exception", "Gone is a LookupError"),
        ("pid: int", "process: int", "Info.pid"),
        ("keep=False", "keep=False, owner=None", None),
        ("model, size", "network, size=1", None),
        ("_inner", "outer", None),
        ("pid: int", "pid: int\n    uid: int", None),
        ("class Pool", "def new(): ...\nclass Pool", None),
    ],
)
def test_a_change_to_python(old, new, culprit):
    def facts(source):
        module = types.ModuleType("sample")
        exec(source, vars(module))
        return set(surface.python_facts(module))

    judge(facts(PACKAGE), facts(changed(PACKAGE, old, new)), culprit)


@pytest.mark.parametrize(
    ("old", "new", "culprit"),
    [
        ("\n  get ", "\n  ", "gpud get"),
        ("--output", "--file", "get --output"),
        ("-o, ", "    ", "get -o"),
        ("--socket <PATH>", "--socket", "--socket VALUE"),
        ("Options:\n", "Options:\n      --new  More\n", None),
    ],
)
def test_a_change_to_the_command_line(old, new, culprit):
    pages = {(): "Commands:\n  get  Write\n\n", ("get",): surface.cli_help(["get"])}
    after = {words: text.replace(old, new) for words, text in pages.items()}
    assert after != pages
    facts = [set(surface.cli_facts(lambda w, p=p: p.get(w, ""))) for p in (pages, after)]
    judge(*facts, culprit)


def test_extending_the_baseline_cannot_hide_a_break(tmp_path):
    def extend(*names):
        return surface.extend(path, {f"proto {name}" for name in names}, docs="")

    path = tmp_path / "baseline.txt"
    assert extend("b") == extend("a", "b") == []
    assert extend("a", "c") == ["proto b"]
    assert path.read_text() == "proto a\nproto b\n"


def test_the_baseline_gains_only_what_the_user_docs_show_as_code(tmp_path):
    (tmp_path / "docs").mkdir()
    (tmp_path / "README.md").write_text("```sh\ngpud get ID -o FILE\n```\nDo not drain or park.")
    (tmp_path / "docs/python.md").write_text("`gpud.make(keep=True)` gives a `Pool` with a `pid`.")
    (tmp_path / "docs/testing.md").write_text("`gpud.Pool(inner=1)`, `gpud drain`, `--output`")
    shown = {
        "cli gpud get -o VALUE",
        "proto gpud.v1.Anything",
        "python gpud.Info.pid",
        "python gpud.Pool",
        "python gpud.make() needs only #0",
        "python gpud.make() takes #0",
        "python gpud.make() takes keep=",
    }
    hidden = {
        "cli gpud drain",
        "cli gpud get --output VALUE",
        "python gpud.Info",
        "python gpud.Pool is a Generic",
        "python gpud.Pool() takes keep=",
        "python gpud.Pool.inner",
        "python gpud.make() has inner=1",
        "python gpud.park",
    }
    path = tmp_path / "baseline.txt"
    assert surface.extend(path, shown | hidden, surface.user_docs(tmp_path)) == []
    assert set(path.read_text().splitlines()) == shown
