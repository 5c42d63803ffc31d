"""What a learner holds behaves after a parking as it does without one."""

import json

import gpud
import pytest
from support import HERE, script
from workloads import Box

COMPARE = """
import gpud, json
def make(name, folder):
    folder.mkdir()
    return Thing(use=KINDS[name](folder))
def use(own):
    return repr(own.use())
results = {}
for name in KINDS:
    local = make(name, pathlib.Path(sys.argv[1], f"{name}-local"))
    expected = [use(local), use(local)]
    try:
        with gpud.learner(make, name, pathlib.Path(sys.argv[1], name)) as learn:
            found = [gpud.apply(learn, use)]
            # The second snapshot is of objects that the first has made.
            for _ in range(2):
                gpud.park(learn)
                gpud.apply(learn, id)
            found.append(gpud.apply(learn, use))
    except Exception as error:
        found = repr(error)
    results[name] = found, expected
print(json.dumps(results))
"""


def test_each_kind_of_object_comes_back_as_it_was(no_torch, tmp_path):
    source = (HERE / "parked_kinds.py").read_text()
    results = json.loads(script(source + COMPARE, tmp_path))
    assert len(results) == source.count("@kind")
    wrong = [f"{name}: {a} is not {b}" for name, (a, b) in results.items() if a != b]
    assert not wrong, "\n".join(wrong)


def test_strings_hash_alike_in_a_worker_of_another_fork_server(serve):
    daemon = serve()
    learn = gpud.learner(Box)
    before = learn.run(hash, "word")
    gpud.park(learn)
    daemon.process.terminate()
    daemon.process.wait()
    daemon.start()
    assert learn.run(hash, "word") == before


def test_a_python_with_no_limit_on_digits_parks(no_torch):
    def make():
        import sys

        del sys.get_int_max_str_digits, sys.set_int_max_str_digits
        return [7]

    learn = gpud.learner(make)
    gpud.park(learn)
    assert learn[0] == 7


def test_star_imports_come_back():
    out = script(
        """
        from IPython.core.interactiveshell import InteractiveShell
        shell = InteractiveShell.instance(user_module=sys.modules["__main__"])
        shell.run_line_magic("load_ext", "gpud")
        first = "from fastai.tabular.all import *\\nfrom scipy.special import *\\nold = set(dir())"
        shell.run_cell_magic("gpud", "lab", first)
        assert shell.run_line_magic("gpud", "park lab").verified
        shell.run_cell_magic("gpud", "lab", "print(old - set(dir()), expit(0), L(1, 2).sum())")
        """
    )
    assert out == "set() 0.5 3\n"


@pytest.mark.parametrize("name", ["Everyday", "Scripted"])
def test_torchs_objects_go_on_as_they_would_have(name):
    import parked_models

    with gpud.learner(getattr(parked_models, name), seed=0) as unbroken:
        expected = [unbroken.step() for _ in range(6)]
    with gpud.learner(getattr(parked_models, name), seed=0) as learn:
        found = [learn.step()]
        gpud.park(learn)
        found.append(learn.step())
        gpud.park(learn)
        found += [learn.step() for _ in range(4)]
    assert found == expected


@pytest.mark.parametrize("sharing", ["file_system", "file_descriptor"])
def test_torchs_flags_and_settings_come_back(sharing):
    import parked_models

    with gpud.learner(parked_models.Flagged, sharing) as learn:
        for count in (1, 2, 3):
            assert learn.step() == (
                (1 - (2 + count) * 1j, -2 - count, True),
                ([0, count], True, True),
                ("meta", 0),
                (True, True),
                False,
                False,
                False,
            )
            gpud.park(learn)


def test_an_iterator_over_a_dict_that_leads_back_to_it_is_refused(no_torch):
    def make():
        table = {"a": 1, "b": 2}
        table["b"] = iter(table.values())
        return Box(table=table)

    learn = gpud.learner(make)
    with pytest.raises(gpud.TransferError, match="an iterator over a dict that leads back to it"):
        gpud.park(learn)
    assert gpud.apply(learn, lambda own: next(own.table["b"])) == 1


def test_a_refusal_names_the_cause_of_an_exception(no_torch):
    def make():
        import socket

        error = ValueError()
        error.__cause__ = OSError(socket.socket(socket.AF_UNIX))
        return Box(error=error)

    with pytest.raises(gpud.TransferError, match=r"learner\.error\.__cause__"):
        gpud.park(gpud.learner(make))


def test_random_graphs_come_back_the_same():
    import parked_graphs

    seeds = range(300)
    with gpud.learner(parked_graphs.Graphs, seeds) as learn:
        # The second snapshot is of objects that the first has made.
        for _ in range(2):
            gpud.park(learn)
            gpud.apply(learn, id)
        found = learn.describe()
    for number, one, other in zip(
        seeds, found, parked_graphs.Graphs(seeds).describe(), strict=True
    ):
        assert one == other, f"seed {number}"


def test_tables_that_shared_memory_are_still_written_apart(no_torch):
    def make():
        import pandas

        raw = pandas.DataFrame({"a": [1, 2]})
        return Box(raw=raw, work=raw.reset_index(drop=True))

    def write(own):
        own.work.loc[0, "a"] = 99
        return own.raw.a.tolist(), own.work.a.tolist()

    learn = gpud.learner(make)
    gpud.park(learn)
    assert gpud.apply(learn, write) == ([1, 2], [99, 2])


def test_jaxs_settings_come_back_and_its_registrations_are_not_lost(no_torch):
    def make():
        import jax

        jax.config.update("jax_enable_x64", True)
        return Box(jax=jax, ones=jax.numpy.ones(1))

    learn = gpud.learner(make)
    gpud.park(learn)
    assert gpud.apply(learn, lambda own: str((own.ones * 2).dtype)) == "float64"
    gpud.apply(learn, lambda own: own.jax.tree_util.register_pytree_node(Box, vars, Box))
    with pytest.raises(gpud.TransferError, match="the pytree Box is registered in native code"):
        gpud.park(learn)
