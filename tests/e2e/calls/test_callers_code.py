"""A worker runs the code that its caller has imported, whatever has become of the files."""

import os
import subprocess
import sys
import textwrap

import nbformat
import pytest
from notebooks import NotebookClient, text
from support import script

pytestmark = pytest.mark.usefixtures("no_torch")

NETS = """
import functools
COUNT, WIDTH = 0, 1
class Base:
    def name(self): return "base"
class Net(Base):
    made = 0
    def __init__(self): self.steps = 0
    def step(self):
        global COUNT
        COUNT, self.steps, Net.made = COUNT + 1, self.steps + 1, Net.made + 1
        return "old", self.steps, COUNT, Net.made
    def name(self): return "old " + super().name()
    @property
    def size(self): return WIDTH
@functools.cache
def scale(): return 10
"""


def test_an_edit_without_a_reload_changes_nothing_even_after_parking(tmp_path):
    (tmp_path / "pkg").mkdir()
    (tmp_path / "pkg/__init__.py").write_text("")
    for name in "pkg/edited", "deleted", "late":
        (tmp_path / f"{name}.py").write_text("def f(): return 1\n")
    source = """
        import inspect, os, pathlib, pkg.edited, deleted, late
        for name in "pkg/edited.py", "late.py":
            pathlib.Path(name).write_text("def f(): return 1000\\n")
        os.remove("deleted.py")
        learn = gpud.learner(dict)
        print(gpud.apply(learn, lambda _: (pkg.edited.f(), deleted.f())))
        print(gpud.apply(learn, lambda _: inspect.getsource(pkg.edited.f)), end="")
        gpud.park(learn)
        print(gpud.apply(learn, lambda _: (pkg.edited.f(), late.f())))
    """
    assert script(source, cwd=tmp_path) == "(1, 1)\ndef f(): return 1\n(1, 1)\n"


def test_an_edit_before_gpud_is_imported_gives_the_old_code_or_names_the_file(tmp_path):
    source = """
        import pathlib, sys
        sys.dont_write_bytecode = False
        import cached
        sys.dont_write_bytecode = True
        import lost, moved
        for name in "cached.py", "lost.py":
            pathlib.Path(name).write_text("def f(): return 1000\\n")
        pathlib.Path("moved.py").write_text("# A comment.\\ndef f(): return 1\\n")
        import gpud, importlib
        print(gpud.isolated(lambda: (cached.f(), moved.f()))())
        try:
            gpud.isolated(lost.f)()
        except gpud.TransferError as error:
            print("lost.py" in str(error), "importlib.reload" in error.hint)
        importlib.reload(lost)
        print(gpud.isolated(lost.f)())
    """
    for name in "cached", "lost", "moved":
        (tmp_path / f"{name}.py").write_text("def f(): return 1\n")
    command = [sys.executable, "-c", textwrap.dedent(source)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.stdout == "(1, 1)\nTrue True\n1000\n", done.stderr


def test_a_reload_reaches_a_live_learner_and_its_instances(tmp_path):
    (tmp_path / "nets.py").write_text(NETS)
    source = """
        import importlib, pathlib, nets
        def edit(old, new):
            file = pathlib.Path("nets.py")
            file.write_text(file.read_text().replace(old, new))
            importlib.reload(nets)
        class Sub(nets.Net):
            def name(self): return "sub " + super().name()
        learn = gpud.learner(nets.Net)
        learn.sub, learn.scale = Sub(), nets.scale
        def look(net):
            return *net.step(), net.name(), net.sub.name(), net.size, net.scale()
        print(*gpud.apply(learn, look))
        edit('"old', '"newer'), edit("0, 1\\n", "0, 22\\n"), edit("10", "3000")
        print(*gpud.apply(learn, look), gpud.apply(learn, lambda n: isinstance(n, nets.Net)))
        gpud.park(learn)
        edit("newer", "newest")
        del learn.scale
        print(learn.step()[:2], gpud.fetch(learn).name(), gpud.learner(nets.Net).size)
    """
    assert script(source, cwd=tmp_path).splitlines() == [
        "old 1 1 1 old base sub old base 1 10",
        "newer 2 1 1 newer base sub newer base 22 3000 True",
        "('newest', 3) newest base 22",
    ]


def test_a_reload_that_fails_leaves_the_old_code_or_is_refused(tmp_path):
    (tmp_path / "steps.py").write_text("def first(): return 1\ndef second(): return 1\n")
    source = """
        import contextlib, importlib, pathlib, steps
        def reload(text):
            pathlib.Path("steps.py").write_text(text)
            with contextlib.suppress(SyntaxError, NameError):
                importlib.reload(steps)
            try:
                print(gpud.apply(learn, lambda _: steps.second()), gpud.isolated(steps.second)())
                print(gpud.apply(learn, lambda _: steps.first()))
            except gpud.TransferError as error:
                print("steps.py failed" in str(error))
        learn = gpud.learner(dict)
        reload("def first(: ")
        reload("def first(): return 2\\noops")
        reload("def first(): return 33\\ndef second(): return 33")
    """
    assert script(source, cwd=tmp_path).splitlines() == ["1 1", "1", "1 1", "True", "33 33", "33"]


def test_autoreload_does_to_a_learner_what_it_does_to_a_local_object(tmp_path):
    (tmp_path / "nets.py").write_text(NETS)
    start = """
        import gpud, nets, os, pathlib, time
        ages = iter(range(5, 500, 5))
        def edit(old, new):
            file, then = pathlib.Path("nets.py"), time.time() + next(ages)
            file.write_text(file.read_text().replace(old, new))
            os.utime(file, (then, then))
        def look(net): return *net.step()[:2], net.name(), net.size, nets.COUNT > 1
        learn, local = gpud.learner(nets.Net), nets.Net()
        def check():
            seen, has_counted = gpud.apply(learn, look), nets.COUNT > 1
            assert seen[:4] == (own := look(local))[:4], (seen, own)
            print(seen[0], seen[3], gpud.learner(nets.Net).step()[0], seen[4] == has_counted)
    """
    cells = [
        "%load_ext autoreload\n%autoreload 2",
        textwrap.dedent(start),
        "check(); edit('return \"old\",', 'return \"body\",')",
        "check(); edit('return WIDTH', 'return helper()\\ndef helper(): return 5')",
        "check(); edit('body', 'whole'); edit('import functools', 'import functools\\nlen([])')",
        "check()",
    ]
    book = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    NotebookClient(book, timeout=90, resources={"metadata": {"path": tmp_path}}).execute()
    assert "".join(map(text, book.cells)).splitlines() == [
        "old 1 old True",
        "body 1 body True",
        "body 5 body True",
        "whole 5 whole True",
    ]


def test_a_module_from_a_path_is_not_swapped_for_its_namesake(tmp_path):
    for name, width in ("net", 64), ("small", 3), ("large", 99):
        (tmp_path / f"{name}.py").write_text(f"class Net: width = {width}\n")
    source = """
        import importlib.util
        def load(file):
            spec = importlib.util.spec_from_file_location("net", file)
            module = sys.modules["net"] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            return module.Net
        def widths(old, cls): return old.width, cls.width
        learn = gpud.learner(load("small.py"))
        print(learn.width, *gpud.apply(learn, widths, load("large.py")))
    """
    assert script(source, cwd=tmp_path) == "3 3 99\n"


def test_an_unlisted_module_and_a_virtual_subclass_arrive_as_they_are(tmp_path):
    for name, width in ("net", 64), ("small", 3):
        (tmp_path / f"{name}.py").write_text(f"WIDTH = {width}\nclass Net: pass\n")
    source = """
        import collections.abc, importlib.util, numbers, os, net
        spec = importlib.util.spec_from_file_location("net", os.path.abspath("small.py"))
        spec.loader.exec_module(small := importlib.util.module_from_spec(spec))
        class Rows: pass
        def look(rows):
            is_sequence = isinstance(rows, collections.abc.Sequence)
            return small.WIDTH, net.WIDTH, is_sequence, issubclass(net.Net, numbers.Number)
        learn = gpud.learner(Rows)
        print(*gpud.apply(learn, look))
        collections.abc.Sequence.register(Rows), numbers.Number.register(net.Net)
        print(*gpud.apply(learn, look), *gpud.isolated(look)(Rows()))
        gpud.park(learn)
        print(*gpud.apply(learn, look))
    """
    assert script(source, cwd=tmp_path).splitlines() == [
        "3 64 False False",
        "3 64 True True 3 64 True True",
        "3 64 True True",
    ]


def test_a_second_import_repeats_no_exit_hook_seed_or_setting(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "job.py").write_text(
        textwrap.dedent("""
            import atexit, os, random, shutil
            os.makedirs(CACHE := os.path.abspath("cache"), exist_ok=True)
            atexit.register(shutil.rmtree, CACHE)
            random.seed(0)
            os.environ["MODE"] = "import"
            os.chdir("sub")
            def look(): return random.random(), os.environ["MODE"], os.getcwd(), CACHE
        """)
    )
    source = """
        import job, os, random
        os.chdir("..")
        os.environ["MODE"] = "script"
        random.seed(1)
        local = [job.look() for _ in range(2)]
        random.seed(1)
        print([gpud.isolated(job.look)() for _ in range(2)] == local, os.path.exists(job.CACHE))
    """
    assert script(source, cwd=tmp_path) == "True True\n"
    assert not os.path.exists(tmp_path / "cache")


def test_a_second_import_empties_and_removes_no_file(tmp_path):
    (tmp_path / "job.py").write_text(
        textwrap.dedent("""
            import os, pathlib
            from shutil import rmtree
            rmtree("results", ignore_errors=True)
            os.mkdir("results")
            pathlib.Path("status").write_text("new")
            LOG = open("log", "a")
            print("header", file=LOG, flush=True)
            def step(_): print("step", file=LOG, flush=True)
            def clean(_): rmtree("results")
        """)
    )
    source = """
        import job, os, pathlib
        pathlib.Path("results/best").touch(), pathlib.Path("status").write_text("running")
        learn = gpud.learner(dict)
        gpud.apply(learn, job.step), gpud.park(learn), gpud.apply(learn, job.step)
        print(os.listdir("results"), open("status").read(), open("log").read().split())
        gpud.apply(learn, job.clean)
    """
    assert script(source, cwd=tmp_path) == "['best'] running ['header', 'step', 'step']\n"
    assert not os.path.exists(tmp_path / "results")


def test_an_import_for_its_side_effect_is_repeated(tmp_path):
    (site := tmp_path / "site-packages").mkdir()
    (site / "codecs_of.py").write_text("KNOWN = []")
    for folder, name in (site, "avif"), (tmp_path, "own"), (site, "used"), (site, "aliased"):
        (folder / f"{name}.py").write_text(f"import codecs_of; codecs_of.KNOWN.append({name!r})")
    source = """
        sys.path.append(__import__("os").getcwd() + "/site-packages")
        import avif, used, aliased as other, os
        def known(_): return vars(__import__("codecs_of"))["known".upper()]
        learn = gpud.learner(dict)
        print(gpud.apply(learn, known), used.__name__)
        import own
        print(gpud.apply(learn, lambda _: "own" in sys.modules))
    """
    assert script(source, cwd=tmp_path) == "['avif', 'used', 'aliased'] used\nTrue\n"
