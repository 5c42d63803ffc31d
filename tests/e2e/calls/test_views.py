"""Views of one memory on both sides, and the learner's own values passed back, as in local code."""

import collections
import dataclasses
import gc
import importlib
import threading
import types
import weakref

import gpud
import numpy as np
import pytest
import torch


def array(n=6):
    return np.arange(n, dtype=np.float32)


def tensor(n=6):
    return torch.arange(float(n))


def values(view):
    return view.tolist() if isinstance(view, torch.Tensor) else list(view)


def bump(view):
    with torch.no_grad():
        view[1] += 1


def on_storage(x):
    return torch.empty(0).set_(x.untyped_storage())


#: How to make a value, and a view of it.
VIEWS = {
    "detach": (tensor, torch.Tensor.detach),
    "data": (tensor, lambda x: x.data),
    "numpy": (tensor, torch.Tensor.numpy),
    "slice of numpy": (tensor, lambda x: x.numpy()[2:]),
    "slice of detach": (tensor, lambda x: x.detach()[2:]),
    "parameter": (tensor, torch.nn.Parameter),
    "storage": (tensor, on_storage),
    "dlpack": (tensor, torch.from_dlpack),
    "mapped": (lambda: tensor(300_000), lambda x: x.detach()[:4]),
    "from_numpy": (array, torch.from_numpy),
    "slice": (array, lambda a: a[2:]),
    "window": (array, lambda a: np.lib.stride_tricks.as_strided(a, (3,), (8,))),
    "memoryview": (array, memoryview),
    "frombuffer": (lambda: bytearray(6), lambda b: np.frombuffer(b, np.uint8)),
    "tensor on a buffer": (lambda: bytearray(6), lambda b: torch.frombuffer(b, dtype=torch.uint8)),
    "view of bytes": (lambda: bytearray(6), memoryview),
    "strided view of bytes": (lambda: bytearray(6), lambda b: memoryview(b)[4::-2]),
}


class Keeper:
    def __init__(self):
        self.kept, self.gone = {}, []

    def keep(self, name, x, takes_view=False):
        self.kept[name] = VIEWS[name][1](x) if takes_view else x
        self.gone.append(weakref.ref(x.untyped_storage()) if torch.is_tensor(x) else None)

    def bump(self, name):
        bump(self.kept[name])
        return values(self.kept[name])

    def freed(self):
        return all(each is None or each() is None for each in self.gone)

    def clear(self):
        self.kept.clear()

    def get(self, name):
        return self.kept[name]

    def run(self, function, *args):
        return function(self, *args)


def links(learn):
    """How many links the two sides have, once each has heard what the other has dropped."""
    learn.freed(), learn.freed()
    return len(learn._gpud_state.peer.context.side.links.by_number)


def park(learn):
    if type(learn) is not Keeper:
        gpud.park(learn)


@pytest.fixture
def learn():
    with gpud.learner(Keeper) as made:
        yield made


def share_memory(learn, between):
    """Each side in turn has only a view, or passes only one. Gives all that both see."""
    mine, seen = {}, []
    for name, (make, view) in VIEWS.items():
        for way in ("it keeps a view", "I keep a view", "I pass a view", "both keep views"):
            x, key = make(), (name, way)
            if name == "parameter" and way == "I pass a view":
                continue
            passed = view(x) if way == "I pass a view" else x
            learn.keep(name, passed, way in ("it keeps a view", "both keep views"))
            learn.run(_rename, name, key)
            mine[key] = view(x) if way in ("I keep a view", "both keep views") else x
    del x, passed
    for _ in range(2):
        between(learn)
        for each in mine.values():
            bump(each), bump(each[2:] if len(each) > 4 else each)
        seen.append(learn.run(_bump_all))
        seen.append({key: values(each[:6]) for key, each in mine.items()})
    return seen, mine


def _rename(keeper, name, key):
    keeper.kept[key] = keeper.kept.pop(name)


def _bump_all(keeper):
    for each in keeper.kept.values():
        bump(each)
    return {key: values(each[:6]) for key, each in keeper.kept.items()}


@pytest.mark.parametrize("between", [id, pytest.param(park, marks=pytest.mark.slow)])
def test_views_on_either_side_show_the_writes_of_both(learn, between):
    seen, mine = share_memory(learn, between)
    assert seen == share_memory(Keeper(), between)[0]
    learn.clear()
    assert links(learn) == 0
    assert mine
    if between is not park:
        assert learn.freed()


def test_a_link_ends_when_the_callers_views_do(learn):
    _, mine = share_memory(learn, lambda _: None)
    # What else uses the memory of these cannot be told, so they last as long as the learner's.
    unknown = [key for key in mine if key in {(n, "I pass a view") for n in ("dlpack", "window")}]
    mine.clear()
    assert links(learn) == len(unknown) == 2


def test_many_small_views_are_let_go_of(learn):
    data = torch.zeros(100, 2)
    learn.run(lambda keeper: keeper.kept.update(rows=[]))
    for row in range(100):
        learn.run(lambda keeper, x: keeper.kept["rows"].append(x.detach()), data[row])
    data += 1
    assert learn.run(lambda keeper: float(sum(keeper.kept["rows"]).sum())) == 200
    learn.run(lambda keeper: keeper.kept["rows"].__delitem__(slice(60)))
    assert links(learn) == 40
    freed = weakref.ref(data.untyped_storage())
    del data
    assert links(learn) == 0
    assert freed() is None


def test_two_learners_do_not_keep_each_others_links(learn):
    other, x = gpud.learner(Keeper), tensor()
    freed = weakref.ref(x.untyped_storage())
    learn.keep("detach", x.detach(), True), other.keep("numpy", x.detach(), True)
    assert (learn.bump("detach")[1], other.bump("numpy")[1], float(x[1])) == (2, 3, 3)
    del x
    links(learn), links(other)
    assert links(learn) == links(other) == 0
    assert freed() is None


def write_through(keeper, name, view):
    before = values(keeper.kept[name][:6])
    bump(view)
    return before, values(keeper.kept[name][:6])


def pass_views_of_what_it_keeps(learn):
    seen = []
    for name, (make, view) in VIEWS.items():
        if make is tensor or make is array:
            learn.keep(name, x := make())
            seen += [learn.run(write_through, name, view(x)) for _ in range(2)], values(x)
    return seen


def test_any_view_of_a_kept_array_is_a_view_there(learn):
    assert pass_views_of_what_it_keeps(learn) == pass_views_of_what_it_keeps(Keeper())
    assert links(learn) == 0


def test_a_view_stays_on_the_old_memory_when_its_tensor_gets_new(learn):
    def scenario(learn):
        learn.keep("detach", x := tensor(), True)
        x.data = x + 10
        bump(x)
        return learn.bump("detach"), values(x)

    assert scenario(learn) == scenario(Keeper())


def test_slices_of_a_kept_array_leave_no_links(learn):
    learn.keep("slice", data := array(20))
    for at in range(10):
        learn.run(lambda _, batch: float(batch.sum()), data[at : at + 4])
    assert links(learn) == 1


def test_a_view_of_a_strided_argument_comes_back_as_its_view(learn):
    def scenario(learn):
        whole, found = torch.arange(60_000.0).reshape(20_000, 3), []
        learn.run(lambda _, x, out: out.extend([x[5:8], x.reshape(-1)[:4]]), whole[:, :1], found)
        learn.run(lambda _, x, out: out.append(x.reshape(-1)[:4] + 0), whole[:, :2], found)
        whole[5] = -1
        return [each.tolist() for each in found]

    assert scenario(learn) == scenario(Keeper())


@dataclasses.dataclass
class Record:
    rows: list


#: How to make each kind of value, and how to change it.
OWN = {
    "tensor": (tensor, bump),
    "array": (array, bump),
    "column": (lambda: array(12).reshape(6, 2)[:, 1], bump),
    "large array": (lambda: array(300_000), bump),
    "large tensor": (lambda: tensor(300_000), bump),
    "objects": (lambda: np.array([1, 2, 3], object), bump),
    "bytes": (lambda: bytearray(3), bump),
    "list": (lambda: [1, float("nan"), (2, "a")], lambda x: x.append(3)),
    "set": (lambda: {1, 2}, lambda x: x.add(len(x) + 1)),
    "nest": (lambda: {"a": [tensor(), {"b": array()}]}, lambda x: bump(x["a"][1]["b"])),
    "deque": (lambda: collections.deque([[1]], 4), lambda x: x[0].append(2)),
    "wrapper": (lambda: collections.UserDict(a=1), lambda x: x.update(a=x["a"] + 1)),
    "record": (lambda: Record([1]), lambda x: x.rows.append(2)),
}


def shown(x):
    return repr(x[:6].tolist() if torch.is_tensor(x) or isinstance(x, np.ndarray) else x)


def make_all(keeper):
    keeper.kept.update({name: make() for name, (make, _) in OWN.items()})


def change_both(keeper, name, x):
    OWN[name][1](x), OWN[name][1](keeper.kept[name])
    return x is keeper.kept[name], shown(x)


def pass_back(learn, between):
    learn.run(make_all)
    mine = {name: learn.get(name) for name in OWN}
    between(learn)
    seen = {name: [learn.run(change_both, name, x), shown(x)] for name, x in mine.items()}
    between(learn)
    for name, x in mine.items():
        OWN[name][1](x)
        seen[name] += learn.run(change_both, name, x), shown(x)
    return seen


@pytest.mark.parametrize("between", [id, pytest.param(park, marks=pytest.mark.slow)])
def test_what_the_learner_holds_is_its_own_when_passed_back(learn, between):
    assert pass_back(learn, between) == pass_back(Keeper(), between)
    assert links(learn) == 0


def test_parts_views_and_repeated_reads_are_the_learners_too(learn):
    def scenario(learn):
        learn.run(make_all)
        kept = learn.kept
        seen = [learn.run(lambda k, x: x is k.kept["nest"]["a"], kept["nest"]["a"])]
        for name in ("tensor", "array", "column", "large tensor"):
            x = learn.get(name)
            for view in (x[1:], x[::2], np.asarray(x)[2:], torch.as_tensor(x).detach()):
                seen += learn.run(write_through, name, view), shown(x)
        for name in ("list", "objects"):
            seen.append(learn.run(change_both, name, kept[name]))
        one, other = learn.get("deque"), learn.kept["deque"]
        seen.append(learn.run(lambda k, a, b: (a.append(5), a is b)[1], one, other))
        other.append(6)
        seen += learn.run(lambda k: shown(k.kept["deque"])), shown(one), shown(other)
        rows = learn.kept["set"]
        rows.add(9)
        seen += learn.run(change_both, "set", rows), shown(rows)
        return seen

    assert scenario(learn) == scenario(Keeper())


def test_two_copies_of_one_tensor_that_both_change_are_refused(learn):
    learn.run(make_all)
    one, other = learn.kept["tensor"], learn.kept["tensor"]
    assert learn.run(lambda _, a, b: a is b, one, other)
    one[0], other[1] = 7, 8
    with pytest.raises(gpud.Conflict, match="two copies"):
        learn.freed()


def test_a_copy_that_is_out_of_date_goes_as_it_is():
    model = gpud.learner(torch.nn.Linear, 2, 2)
    start = model.state_dict()
    for _ in range(2):
        model.load_state_dict(start)
        assert torch.equal(model.bias.detach(), start["bias"])
        gpud.apply(model, lambda model: model.bias.data.add_(1).shape)
        assert not torch.equal(model.bias.detach(), start["bias"])
    gpud.apply(model, lambda _, weights: weights["bias"].zero_().shape, fresh := model.state_dict())
    assert model.bias.tolist() == fresh["bias"].tolist() == [0, 0]
    fresh["bias"] += 1
    assert model.bias.tolist() == [1, 1]


def test_a_kept_view_of_the_learners_memory_shows_the_writes_of_both(learn):
    def scenario(learn):
        learn.run(make_all)
        mine = learn.run(lambda keeper: keeper.kept["tensor"].detach())
        learn.keep("detach", mine)
        seen = learn.bump("tensor"), values(mine)
        bump(mine)
        return seen, learn.bump("detach"), values(mine), learn.bump("tensor")

    assert scenario(learn) == scenario(Keeper())


def test_a_copy_of_a_container_keeps_nothing_alive(learn):
    def make(keeper):
        keeper.keep("rows", x := tensor())
        keeper.kept["rows"] = [{"x": x}]

    for passes_it_back in (False, True):
        learn.run(make)
        rows = learn.get("rows")
        if passes_it_back:
            learn.run(lambda _, rows: None, rows)
        learn.clear()
        assert learn.freed()
        assert rows[0]["x"].tolist() == values(tensor())


def test_a_list_that_the_learner_holds_only_through_a_tuple_is_followed(learn):
    learn.run(lambda keeper: keeper.kept.update(pair=([1], [2])))
    first, second = learn.get("pair")
    first.append(3)
    assert learn.run(lambda keeper, x: x is keeper.kept["pair"][1], second)
    assert learn.get("pair") == ([1, 3], [2])


@dataclasses.dataclass(slots=True)
class Slotted:
    rate: float


class Settings(dict):
    pass


@pytest.mark.parametrize("others", [0, 100])
def test_a_write_to_a_field_of_a_returned_record_reaches_the_learner(learn, others):
    def make(keeper):
        records = [Record([1]), Slotted(1), types.SimpleNamespace(rate=1, old=2), Settings()]
        keeper.kept = {"records": records, "others": [[each] for each in range(others)]}

    def scenario(learn):
        learn.run(make)
        records, _others, seen = learn.get("records"), learn.get("others"), []
        del records[2].old
        for rate in (2, 3):
            learn.freed()
            for each in records:
                each.rate = rate
            records[0].rows = [rate]
            seen.append(learn.run(lambda k: repr([k.kept, [e.rate for e in k.kept["records"]]])))
        return seen, learn.run(lambda keeper, x: x is keeper.kept["records"], records)

    assert scenario(learn) == scenario(Keeper())


@dataclasses.dataclass(eq=False)
class Node:
    parent: object
    children: list


Pair = collections.namedtuple("Pair", ["parent", "children"])


def looped(leaf):
    rows = [leaf]
    rows.append(rows)
    return rows


def tree(make, children):
    def grow(leaf):
        root = make(None, [leaf])
        children(root).extend(make(root, []) for _ in range(2))
        return root

    return grow, children


#: How to make a cycle around a value, and to find a list in it.
CYCLES = {
    "list": (looped, lambda x: x),
    "dicts": tree(lambda parent, rows: {"up": parent, "down": rows}, lambda x: x["down"]),
    "records": tree(Node, lambda x: x.children),
    "tuples": tree(Pair, lambda x: x.children),
}


def make_cycle(keeper, name):
    keeper.keep(name, leaf := tensor())
    keeper.kept[name] = CYCLES[name][0](leaf)
    return keeper.kept[name]


def grow_cycle(keeper, name, x):
    given, own = map(CYCLES[name][1], (x, keeper.kept[name]))
    given.append(0)
    return given is own, len(own)


@pytest.mark.parametrize("between", [id, pytest.param(park, marks=pytest.mark.slow)])
def test_a_container_that_holds_itself_is_the_learners_when_passed_back(learn, between):
    def scenario(learn):
        seen = []
        for name, (_, children) in CYCLES.items():
            x = learn.run(make_cycle, name)
            between(learn)
            for _ in range(2):
                children(x).append(1)
                seen += learn.run(grow_cycle, name, x), len(children(x))
        return seen

    assert scenario(learn) == scenario(Keeper())
    assert links(learn) == 0


def test_a_cycle_that_is_out_of_date_goes_as_it_is(learn):
    x = learn.run(make_cycle, "dicts")
    learn.run(lambda keeper: keeper.kept["dicts"]["down"][1]["down"].append(5))
    assert learn.run(grow_cycle, "dicts", x) == (False, 3)


def test_a_returned_cycle_is_freed_on_either_side(learn):
    def read_all():
        return {name: learn.run(make_cycle, name) for name in CYCLES}

    _held = read_all()
    learn.clear()
    assert learn.run(lambda keeper: (gc.collect(), keeper.freed())[1])
    leaves = [weakref.ref(CYCLES[name][1](x)[0]) for name, x in read_all().items()]
    learn.freed(), gc.collect(), learn.freed()
    assert [each() for each in leaves] == [None] * len(CYCLES)


def test_a_results_own_containers_are_freed_at_once_however_many_others_are_held(learn):
    def step(keeper):
        was_freed = keeper.freed()
        keeper.gone.append(weakref.ref((x := tensor()).untyped_storage()))
        return {"x": x, "names": keeper.kept["log"][0], "was_freed": was_freed}

    learn.run(lambda keeper: keeper.kept.update(log=[[each] for each in range(5000)]))
    _log = learn.get("log")
    assert all(each["was_freed"] for each in [learn.run(step) for _ in range(10)])


@pytest.mark.slow
def test_a_jax_array_is_the_learners_when_passed_back(learn):
    def make(keeper):
        keeper.kept["weights"] = {"w": importlib.import_module("jax.numpy").ones(3), "n": [1]}

    def look(keeper, weights):
        weights["n"].append(2)
        return weights is keeper.kept["weights"], float(weights["w"].at[0].set(5).sum())

    learn.run(make)
    weights = learn.get("weights")
    assert learn.run(look, weights) == learn.run(look, weights) == (True, 7)
    assert weights["n"] == [1, 2, 2]
    learn.run(lambda keeper: keeper.kept["weights"].update(w=keeper.kept["weights"]["w"] * 2))
    assert weights["w"].tolist() == [2, 2, 2]
    learn.clear()
    assert links(learn) == 0


def test_a_change_to_a_result_that_the_learner_does_not_hold_stays_here(learn):
    learn.run(make_all)
    result = learn.run(lambda keeper: {"record": Record(keeper.kept["list"])})
    result["lock"] = result["record"].lock = threading.Lock()
    result["record"].rows.append(4)
    rows = learn.get("list")
    assert rows[-1] == 4
    learn.clear()
    rows.append(threading.Lock())
    assert learn.run(lambda keeper: len(keeper.kept)) == 0


def test_a_changed_copy_that_is_put_in_another_is_the_learners_own_there(learn):
    def look(keeper):
        a, b, c = keeper.kept.values()
        return b[0] is a, c[0]["b"] is b, repr(keeper.kept)

    def scenario(learn):
        learn.run(lambda keeper: keeper.kept.update(a={"x": [1]}, b=[], c=[]))
        a, b, c = map(learn.get, "abc")
        a["x"].append(2), a.update(y=3), b.append(a), c.append({"b": b})
        return learn.run(look), learn.run(look), repr([a, b, c])

    assert scenario(learn) == scenario(Keeper())


def test_putting_a_copy_inside_itself_is_refused(learn):
    learn.run(make_all)
    record = learn.get("record")
    record.rows.append(Node(record, []))
    with pytest.raises(gpud.Error, match="inside itself"):
        learn.freed()
    assert learn.get("record").rows == [1]
