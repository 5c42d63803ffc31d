"""What holds a learner's memory."""

import collections
import functools
import gc
import json
import re
import subprocess
import sys
import threading
import types
import warnings
import weakref
from xml.etree import ElementTree

import cloudpickle
import gpud
import numpy as np
import pytest
import torch
from gpud._memory import gauges
from gpud._runtime import cells
from measured import Trainer, block, paths_by_size, quick_report
from support import cli, script
from torch.utils.checkpoint import checkpoint
from workloads import MIB, Box

cloudpickle.register_pickle_by_value(sys.modules[__name__])
SHOWS_SAVED = hasattr(torch._C._autograd.SavedTensor, "data")
needs_saved = pytest.mark.skipif(not SHOWS_SAVED, reason="this torch hides what graphs save")

BASES = object, list, dict
GROWS = "grows from call to call"


def report_after(prepare):
    learn = gpud.learner(Box)
    gpud.apply(learn, prepare)
    return quick_report(learn)


def test_a_tensor_held_three_ways_lists_all_three_and_views_count_once():
    def prepare(box):
        big = torch.ones(1024, 1024)
        box.history = [None] * 412 + [big]
        box.peek = lambda: big
        sys.modules["__main__"].best = big
        box.rows = block(2)[:10]
        box.same = box.rows.numpy()[2:]
        array = np.ones(3 * MIB, np.uint8)
        box.parts = torch.from_numpy(array[: 2 * MIB]), torch.from_numpy(array[MIB:])

    first, second, third, *_ = report_after(prepare).tensors
    assert (first.nbytes, first.shape, first.dtype) == (4 * MIB, (1024, 1024), "float32")
    assert (first.device, first.group, first.is_view) == ("cpu", "other", False)
    assert first.paths == ["learner.history[412]", "learner.peek.<closure big>", "__main__.best"]
    assert (second.nbytes, second.paths) == (3 * MIB, ["learner.parts[0]", "learner.parts[1]"])
    assert (third.nbytes, third.shape, third.is_view) == (2 * MIB, (10,), True)
    assert sorted(third.paths) == ["learner.rows", "learner.same"]


def test_every_kind_of_reference_has_a_path():
    def prepare(box):
        class Slotted:
            __slots__ = ("slot", "unset")
            shared = torch.ones(101)

        def generate():
            batch = torch.ones(102)
            yield
            del batch

        def fail():
            doomed = torch.ones(103)
            raise ValueError(len(doomed))

        def wait(started):
            prefetched = torch.ones(104)
            started.set()
            threading.Event().wait(len(prefetched) * 10)

        box.slotted = Slotted()
        box.slotted.slot = torch.ones(100)
        next(generator := generate())
        box.generator = generator
        try:
            fail()
        except ValueError as error:
            box.error = error
        started = threading.Event()
        threading.Thread(target=wait, args=[started], name="loader", daemon=True).start()
        started.wait()
        json.stash = {"key": (torch.ones(105),)}
        box.queue = collections.deque([torch.ones(106)])
        box.members = {torch.ones(107)}
        box.partial = functools.partial(print, end=torch.ones(108))
        box.default = lambda kept=torch.ones(109): None  # noqa: B008
        box.weight = torch.ones(110, requires_grad=True)
        box.weight.extra = torch.ones(111)
        box.storage = torch.ones(112).untyped_storage()
        box.sparse = torch.ones(113).to_sparse()
        box.objects = np.array([None, Box(inner=torch.ones(114))])
        box.first = box.second = [torch.ones(115)]
        box.meta = torch.empty(116, device="meta")
        with warnings.catch_warnings(record=True):
            if hasattr(torch.jit, "trace"):
                box.script = torch.jit.trace(torch.nn.Linear(119, 2, bias=False), torch.ones(119))
        gc.disable()
        cycle = [torch.ones(117)]
        cycle.append(cycle)
        del cycle
        return Box(kept=torch.ones(118))

    learn = gpud.learner(Box)
    proxy = gpud.apply(learn, prepare)
    paths = {size // 4: ways for size, ways in paths_by_size(gpud.memory(learn)).items()}
    assert paths[100][0] == "learner.slotted.slot"
    assert paths[101][0].endswith("Slotted.shared")
    assert paths[102][0] == "learner.generator.<local batch of generate()>"
    assert paths[103][0] == "learner.error.__traceback__.tb_next.tb_frame.<local doomed of fail()>"
    assert paths[104] == ["<wait() in thread loader>.prefetched"]
    assert paths[105] == ["json.stash['key'][0]"]
    assert paths[106] == ["learner.queue[0]"]
    assert paths[107] == ["learner.members.<member>"]
    assert paths[108] == ["learner.partial.keywords['end']"]
    assert paths[109] == ["learner.default.__defaults__[0]"]
    assert paths[111] == ["learner.weight.extra"]
    assert paths[112] == ["learner.storage"]
    assert paths[113] == paths[226] == ["learner.sparse"]
    assert paths[114] == ["learner.objects.flat[1].inner"]
    assert sorted(paths[115]) == ["learner.first[0]", "learner.second[0]"]
    if hasattr(torch.jit, "trace"):
        assert re.fullmatch(r"learner\.script\..*<parameter weight>", paths[238][0])
    assert 116 not in paths
    assert "gc.collect()" in paths[117][0]
    assert paths[118] == ["<proxy of Box>.kept"]
    del proxy
    assert 118 * 4 not in paths_by_size(quick_report(learn))


@needs_saved
def test_totals_are_grouped_and_add_up_to_what_the_daemon_measures():
    def prepare(trainer, data):
        trainer.step()
        trainer.last = trainer.loss(rows=1000)
        trainer.ballast, trainer.unwritten, trainer.data = block(64), torch.empty(16 * MIB), data

    learn = gpud.learner(Trainer)
    gpud.apply(learn, prepare, gpud.share(block(8)))
    used = gpud.info(learn).used_bytes
    report = quick_report(learn)
    weights = 4 * (257 * 512 + 513 * 4)
    assert report.groups["parameters"] == report.groups["gradients"] == weights
    assert report.groups["optimizer state"] == 2 * weights + 4 * 4
    assert report.groups["graphs"] == pytest.approx(4 * 1000 * (256 + 512 + 4), abs=64)
    assert report.groups["other"] == pytest.approx(136 * MIB, abs=MIB)
    assert report.uncharged_bytes == pytest.approx(72 * MIB, abs=4 * MIB)
    assert report.tensor_bytes == sum(report.groups.values()) - report.uncharged_bytes
    parts = report.tensor_bytes, report.cache_bytes, report.context_bytes, report.rest_bytes
    assert min(parts) >= 0
    assert sum(parts) == report.used_bytes == pytest.approx(used, abs=16 * MIB)

    first = {each.paths[0]: each for each in report.tensors}
    assert (
        "learner.optimizer.param_groups[0]['params'][0]" in first["learner.model[0].weight"].paths
    )
    assert first["learner.model[0].weight.grad"].group == "gradients"
    assert "learner.optimizer.state[learner.model[0].weight]['exp_avg']" in first
    activation = next(each for each in report.tensors if each.shape == (1000, 512))
    assert activation.group == "graphs"
    assert "learner.last.grad_fn.<graph: ReluBackward0 saved result>" in activation.paths
    holders = {each.path: each.nbytes for each in report.holders}
    assert holders["learner.ballast"] == 64 * MIB
    assert holders["learner.last"] == pytest.approx(report.groups["graphs"], abs=64)


@needs_saved
def test_a_report_runs_none_of_the_learners_code_and_keeps_nothing_alive():
    def prepare(box):
        box.ran = ran = []

        def note(*args, **kwargs):
            ran.append("ran")
            raise RuntimeError

        names = "__getattribute__", "__repr__", "__len__", "__iter__", "__eq__", "__sizeof__"
        traps = dict.fromkeys(names, note) | {"__class__": property(note), "items": note}
        meta = type("Meta", (type,), {"__hash__": note, "__getattr__": note, "__eq__": note})
        box.traps = [meta("Trap", (base,), traps | {"__hash__": lambda _: 0})() for base in BASES]
        object.__setattr__(box.traps[0], "inner", torch.ones(201))
        list.append(box.traps[1], torch.ones(202))
        dict.__setitem__(box.traps[2], box.traps[0], torch.ones(203))
        members = {"__torch_function__": classmethod(note), "grad": property(note)}
        box.subclass = torch.Tensor._make_subclass(
            type("Sub", (torch.Tensor,), members), torch.ones(204)
        )

        class Double(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(torch.ones(205))
                return x * 2

        leaf = torch.ones(206, requires_grad=True)
        box.custom = Double.apply(leaf)
        box.checkpointed = checkpoint(lambda x: ran.append(1) or x.sin(), leaf, use_reentrant=False)
        with torch.autograd.graph.saved_tensors_hooks(lambda _: [torch.ones(207)], note):
            box.hooked = leaf.cos()

        def generate():
            batch = torch.ones(208)
            yield weakref.ref(batch)
            batch = None
            yield

        box.generator = generate()
        box.batch = next(box.generator)
        ran.clear()

    def afterwards(box):
        next(box.generator)
        return box.ran, box.batch() is None, gc.isenabled(), torch.is_grad_enabled()

    learn = gpud.learner(Box)
    gpud.apply(learn, prepare)
    report = quick_report(learn)
    assert {4 * size for size in range(201, 209)} <= paths_by_size(report).keys()
    assert {each.group for each in report.tensors if each.shape in ((205,), (207,))} == {"graphs"}
    assert gpud.apply(learn, afterwards) == ([], True, True, True)


def test_a_report_says_so_when_torch_hides_what_graphs_save():
    report = report_after(lambda box: vars(box).update(y=torch.ones(9, requires_grad=True).exp()))
    assert ("does not show what graphs have saved" in str(report)) != SHOWS_SAVED


def test_the_peak_is_that_of_the_last_call():
    def replace(box, mib):
        box.a = b"x" * (mib * MIB)

    learn = gpud.learner(Box)
    learn.run(lambda: len(b"x" * (200 * MIB)))
    for _ in range(2):
        gpud.apply(learn, replace, 48)
    report = quick_report(learn)
    last = report.last_call
    assert last.peak_bytes - last.before_bytes == pytest.approx(48 * MIB, abs=6 * MIB)
    assert last.after_bytes == pytest.approx(last.before_bytes, abs=6 * MIB)
    assert max(each.peak_bytes for each in report.history) > 195 * MIB
    assert quick_report(learn).peak_bytes == last.peak_bytes


@needs_saved
def test_a_hundred_thousand_tensors_and_a_graph_as_deep():
    def prepare(box):
        box.history = [torch.ones(3) for _ in range(100_000)]
        box.total = torch.ones(5, requires_grad=True) * torch.ones(5)
        for _ in range(20_000):
            box.total = box.total.neg()

    report = report_after(prepare)
    paths = {path for each in report.tensors for path in each.paths}
    assert {f"learner.history[{at}]" for at in range(100_000)} <= paths
    assert "learner.total.grad_fn.<graph: MulBackward0 saved other>" in paths
    assert str(report.holders[0]) == "learner.history (100,000 tensors)"
    assert len(str(report).splitlines()) < 60


def test_unusual_items_of_long_lists_keep_their_paths_and_sizes():
    def prepare(box):
        box.plain, box.twice, box.aliased = ([torch.ones(3) for _ in range(300)] for _ in range(3))
        box.plain[1:4] = torch.ones(9, device="meta"), torch.ones(0), torch.ones(5).to_sparse()
        box.best, box.other = box.plain[299], box.aliased
        box.twice.append(box.twice[7])

    found = collections.Counter()
    for each in report_after(prepare).tensors:
        found[" ".join(sorted(path.removeprefix("learner.") for path in each.paths))] += each.nbytes
    expected = {"plain[0]": 12, "plain[1]": 0, "plain[2]": 0, "plain[3]": 60, "plain[298]": 12}
    expected |= {"best plain[299]": 12, "twice[300] twice[7]": 12, "aliased[5] other[5]": 12}
    assert {paths: found[paths] for paths in expected} == expected


def test_the_report_prints_and_shows_in_a_notebook():
    learn = gpud.learner(Trainer, name="net")
    gpud.apply(learn, lambda trainer: setattr(trainer, "odd", {"<b>": block(3)}))
    learn.step()
    report = quick_report(learn, top=2)
    assert (len(report.tensors), report.tensor_count > 20) == (2, True)
    row = "3.0 MiB  uint8[3145728]     cpu     other       learner.odd['<b>']"
    assert row in str(report)
    assert "at the peak" in str(report)
    page = ElementTree.fromstring(report._repr_html_())
    assert "learner.odd['<b>']" in [cell.text for cell in page.iter("td")]
    steps = page.findall(".//{http://www.w3.org/2000/svg}path")[-1].get("d")
    assert steps.count("H") == len(report.history) >= 3

    with pytest.raises(gpud.InvalidRequest, match="top cannot be -1"):
        gpud.memory(learn, top=-1)
    with pytest.raises(gpud.InvalidRequest, match="takes a proxy"):
        gpud.memory("net")


def test_without_torch_there_is_a_report_a_warning_and_an_annotated_error(no_torch):
    source = """
        from workloads import Box, MIB, take_host
        from support import cli
        learn = gpud.learner(Box, kwargs={"log": []}, name="plain")
        for _ in range(40):
            gpud.apply(learn, lambda box: box.log.append(b"x" * MIB))
        print(gpud.memory(learn), cli("memory", "plain", "--top", 3).stdout)
        try:
            learn.run(bytearray, 1 << 60)
        except MemoryError as error:
            print(error)
        try:
            gpud.predict(learn, [1])
        except gpud.InvalidRequest as error:
            print(error)
        hidden, native = gpud.learner(Box), gpud.learner(Box)
        def leak():
            from ctypes import CDLL
            CDLL(None).strdup(b"x" * (16 * MIB))
        for _ in range(48):
            hidden.run(take_host, 2 * MIB)
        for _ in range(44):
            native.run(leak)
        native.destroy()
        assert "torch" not in sys.modules
        assert not learn.run(lambda: "torch" in sys.modules)
    """
    out = script(source, stderr=subprocess.STDOUT)
    assert "`learner.log` gains 1.0 MiB a call" in out
    assert out.count("40.0 MiB  learner.log (40 tensors)") == 3
    assert "37 of 40 tensors are not shown" in out
    assert "`sys.parked` gains 2.0 MiB a call" in out
    assert re.search(r"about 1[56]\.\d MiB a call, and no Python container", out), out
    assert "runs torch models" in out


def test_cells_are_reported_by_their_variables():
    learn = gpud.learner(cells.Cells)
    source = "import torch; net = torch.nn.Linear(300, 300); losses = [torch.ones(7)]"
    gpud.apply(learn, cells.Cell("nb", source, {}, []))
    paths = paths_by_size(quick_report(learn))
    assert (paths[360_000], paths[28]) == (["__main__.net.weight"], ["__main__.losses[0]"])
    assert gpud.predict(learn, torch.ones(5, 300)).shape == (5, 300)


def test_resetting_cudas_peak_for_each_call_does_not_show_in_torch(monkeypatch):
    """With a stand-in for the allocator's statistics; tests/gpu has the real thing."""
    figures = {"current": 0, "peak": 0}

    def allocate(*levels):
        figures.update(current=levels[-1], peak=max(figures["peak"], *levels))

    native = types.SimpleNamespace(
        _cuda_memoryStats=lambda _: {
            "num_ooms": 0,
            "oversize_segments": dict(figures),
            **{name: {"all": dict(figures)} for name in ("allocated_bytes", "reserved_bytes")},
        },
        _cuda_resetPeakMemoryStats=lambda _: figures.update(peak=figures["current"]),
    )
    gauge = gauges.Cuda()
    assert gauge.take() == (0, 0)
    assert not torch.cuda.is_initialized()
    with monkeypatch.context() as patch:
        for name in ("is_initialized", "device_count"):
            patch.setattr(torch.cuda, name, lambda: 1)
        patch.setattr(torch.cuda.memory, "is_initialized", lambda: True)
        for name, function in vars(native).items():
            patch.setattr(torch._C, name, function, raising=False)
        for name in gauges._STATISTICS[1]:
            patch.delattr(torch._C, name, raising=False)
        allocate(900, 100)
        assert gauge.take() == (100, 900)
        allocate(300, 200)
        assert gauge.take() == (200, 300)
        assert torch.cuda.max_memory_allocated(0) == 900
        allocate(500, 200)
        torch.cuda.reset_peak_memory_stats(0)
        assert torch.cuda.max_memory_allocated(0) == 200
        assert gauge.take() == (200, 500)


def test_a_report_that_is_too_long_for_grpc_says_so():
    learn = gpud.learner(lambda: [torch.ones(1) for _ in range(20_000)], name="many")
    assert "list fewer" in cli("memory", "many", "--top", 99_999, check=False).stderr
    assert len(learn) == 20_000


def test_a_restore_is_not_charged_to_the_next_call():
    learn = gpud.learner(lambda: Box(ballast=block(64)))
    gpud.park(learn)
    assert len(gpud.apply(learn, lambda box: box.ballast.shape)) == 1
    last = quick_report(learn).last_call
    # On `cpu` this is the worker's growth, less whatever else it has freed.
    assert last.before_bytes > 48 * MIB
    assert last.peak_bytes - last.before_bytes < 16 * MIB


def test_the_proxies_of_a_client_that_has_not_come_back_are_reported():
    with gpud.learner(Box, name="absent", keep=True) as learn:
        _proxy = gpud.apply(learn, lambda _: Box(kept=block(3)))
        gpud.park(learn)
        source = """
            learn = gpud.attach("absent")
            learn.echo(1)
            print(gpud.memory(learn, libraries=False).tensors[0].paths)
        """
        assert script(source) == "['<proxy of Box>.kept']\n"
        # Another client has brought it back, so it is not parked.
        assert quick_report(learn).tensors[0].nbytes == 3 * MIB
        learn.destroy()


def test_a_parked_learner_stays_parked_and_python_says_what_the_cli_says():
    learn = gpud.learner(lambda: Box(ballast=block(3)), name="asleep")
    gpud.park(learn)
    with pytest.raises(gpud.DaemonError, match="parked: it holds no device memory") as caught:
        gpud.memory(learn)
    assert cli("memory", "asleep", check=False).stderr == f"error: {caught.value}\n"
    assert gpud.info(learn).state == "parked"
    learn.echo(1)
    assert quick_report(learn).tensors[0].nbytes == 3 * MIB
