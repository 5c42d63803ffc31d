"""Views of one memory on both sides, and the learner's own values passed back, as in local code."""

import collections
import dataclasses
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
