"""A cached function's result is one object, whoever computes it and whoever changes it."""

import pytest
from test_module_objects import compare
from test_never_silent import run

STORE = """
import dataclasses, enum, functools, os, random
@functools.cache
def table(name): return {"rows": list(range(2000)), "array": bytearray(9000)}
@functools.lru_cache(100)
def row(n): return [n]
@functools.cache
def drawn(name): return [random.random() for _ in range(2000)]
class Side(enum.Enum): LEFT = 0
@dataclasses.dataclass(frozen=True)
class Shape:
    side: Side
    kind: type = int
@functools.cache
def of(shape): return []
@functools.cache
def deep(n): return n and deep(n - 1) + 1
def change(name):
    table(name)["rows"].append(1)
    table(name)["array"][0] += 1
    [row(n) for n in range(40)][-1].append(name), of(Shape(Side.LEFT)).append(name)
def look(name):
    found = table(name)
    return len(found["rows"]), found["array"][0], row(39), of(Shape(Side.LEFT)), drawn(name)[0]
TABLES = {"a": []}
def count(): return len(TABLES["a"])
def in_child(name):
    read, write = os.pipe()
    if not os.fork():
        try: os.write(write, repr(look(name)).encode())
        finally: os._exit(0)
    os.close(write), os.wait()
    return os.read(read, 1 << 16)
"""
CHANGING = """
import random, store
random.seed(0)
here = lambda f: f()
name = 0
for first, second in (here, there), (there, here), (there, alone), (alone, there):
    name += 1
    first(lambda: store.look(name)), second(lambda: (store.change(name), store.change(-name)))
    for call in alone, here, there:
        print(call(lambda: (store.look(name), store.look(-name))))
held = store.table("held")
there(lambda: store.change("held")), store.change("late"), store.look("late")
there(lambda: store.table("kept") and None), park(), there(lambda: store.change("kept"))
print(len(held["rows"]), there(lambda: store.in_child("late")), alone(lambda: store.look("kept")))
print(there(lambda: store.look("late")), store.deep(400))
"""


@pytest.mark.usefixtures("no_torch")
def test_a_change_to_any_result_is_seen_on_both_sides(tmp_path):
    compare(tmp_path, CHANGING, store=STORE)


NOTEBOOK = """
import functools, random, store
random.seed(0)
@functools.cache
def table(name): return list(range(2000 if name > 0 else 2))
@functools.cache
def drawn(name): return [random.random() for _ in range(2000)]
@functools.cache
def scaled(n): return n * FACTOR
def change(): table(0).append(1), table(name).append(2), table(-name).append(3)
def look(): return [len(table(n)) for n in (0, name, -name)], drawn(name)[0], sum(map(scaled, ALL))
here, name, FACTOR, ALL = lambda f: f(), 0, 1, range(40)
table(0)
for first, second in (here, there), (there, here), (there, alone), (alone, there):
    name += 1
    first(look), second(change)
    print([call(look) for call in (alone, here, there)])
    name == 2 and park()
FACTOR = 2
scaled.cache_clear(), there(lambda: table.cache_clear())
print(there(look), look())

part = store.TABLES["a"]
for call in there, here, there, alone:
    print(call(lambda: (part.append(1), store.count())))

def add(found): return found["rows"].append(1), store.look(name)
held = store.table(name := "global")
print(there(lambda: add(held)), add(held), there(lambda: add(held)), alone(lambda: add(held)))
passed = [store.table(name := "argument")]
for _ in range(2):
    print(add(*passed) if learn is None else gpud.apply(learn, lambda _, it: add(it), *passed))
    print(add(*passed), there(lambda: store.look(name)))
"""


@pytest.mark.usefixtures("no_torch")
@pytest.mark.slow
def test_a_notebooks_cache_and_a_result_that_is_also_a_global_or_an_argument(tmp_path):
    compare(tmp_path, NOTEBOOK, store=STORE)


def test_a_result_for_an_object_is_fetched_or_refused_once_it_changes(no_torch, tmp_path):
    loader = """
        import functools
        class Loader:
            @functools.cache
            def seen(self): return []
        def count(_, loader): return len(loader.seen())
        def add(_, loader=None): (loader or Loader()).seen().append(1)
    """
    source = """
        from loader import Loader, add, count
        def advice(*call): return "has been changed" in refused(*call, kind=gpud.Conflict)
        learn, one = gpud.learner(dict), Loader()
        gpud.apply(learn, add)
        print(count(None, one), gpud.apply(learn, count, one))
        gpud.apply(learn, add, one)
        print(gpud.apply(learn, count, one), advice(one.seen), advice(gpud.isolated(count), 0, one))
        Loader.seen.cache_clear(), add(None, one)
        print(gpud.apply(learn, count, one), count(None, Loader()))
    """
    assert run(tmp_path, source, loader=loader) == ["0 0", "1 True True", "1 0"]


def test_an_unchanged_result_goes_nowhere_and_an_evicted_one_is_freed(no_torch, tmp_path):
    data = """
        import functools, os, weakref, array
        @functools.cache
        def load(name): return print('load', name) or [0] * 2000
        @functools.cache
        def square(n): return n * n
        @functools.lru_cache(1)
        def image(n): return array.array("B", bytes(9000))
        def alive():
            found = [weakref.ref(image(n)) for n in range(9)]
            return sum(each() is not None for each in found)
        def fill(_): return load("there")[0], sum(map(square, range(1000))), alive() <= 2
    """
    source = """
        import data
        learn, _ = gpud.learner(dict), data.load("here")
        gpud.apply(learn, lambda _: data.load("here")[0])
        print(gpud.apply(learn, data.fill)[2], data.alive() <= 2)
        print(data.load.cache_info().currsize, data.square.cache_info().currsize)
    """
    assert run(tmp_path, source, data=data) == [
        *["load here"] * 2,
        "load there",
        "True True",
        "1 1000",
    ]


CHANGEABLE = """
import functools, os, pathlib, random
@functools.cache
def read(name): return {"text": pathlib.Path(name).read_text(), "rows": list(range(2000))}
@functools.cache
def draw(n): return random.Random().random()
@functools.lru_cache(40)
def recent(n): return random.Random().random()
@functools.cache
def words(_): return {str(n) for n in range(2000)}, {"device": os.getpid()}
@functools.cache
def deep(n): return n and deep(n - 1) + 1
"""


@pytest.mark.parametrize(
    "start", ["from files import *", pytest.param(CHANGEABLE, id="cell", marks=pytest.mark.slow)]
)
def test_a_result_that_comes_out_differently_is_fetched_or_refused(no_torch, tmp_path, start):
    source = """
learn = gpud.learner(dict)
def there(f): return gpud.apply(learn, lambda _: f())
def text(name): return read(name)["text"]
def conflict(*call): return "cache_clear" in refused(*call, kind=gpud.Conflict)
def write(text): [pathlib.Path(name).write_text(text) for name in "abcd"]
there(lambda: (text, draw, recent, words, deep) and None)
write("old"), text("a"), text("b"), there(lambda: (text("c"), len(words(0)), deep(300)))
write("new"), os.remove("b")
print(there(lambda: (text("a"), text("b"))), conflict(text, "c"))
ours = [*map(draw, range(50))]
print(there(lambda: [*map(draw, range(60))])[:50] == ours, conflict(draw, 59))
there(lambda: [*map(recent, range(40))]), there(lambda: [*map(recent, range(40, 80))])
print(recent(39) < 1, len(words(0)[0]), deep(300))
[*map(draw, range(100, 11_000))]
print(gpud._pickling.caches.callee(draw) is draw.__wrapped__)
read.cache_clear()
print(text("c"))
"""
    assert run(tmp_path, start + source, files=CHANGEABLE) == [
        "('old', 'old') True",
        "True False",
        "True 2000 300",
        "True",
        "new",
    ]


MODELS = """
import functools, torch
@functools.cache
def get_model(name):
    model = torch.nn.Sequential(torch.nn.Linear(2, 1), torch.nn.Dropout())
    model.load_state_dict({"0.weight": torch.ones(1, 2), "0.bias": torch.ones(1)}) if name else None
    return model
@functools.cache
def loaded(name):
    model = torch.nn.Linear(2, 1, device="meta")
    model.load_state_dict({"weight": torch.ones(1, 2), "bias": torch.ones(1)}, assign=True)
    return model
def look(model): return model.training, [each.tolist() for each in model.parameters()]
def train(model):
    model(torch.ones(2)).sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    return look(model), [repr(each.grad) for each in model.parameters()]
"""
USING = """
import functools, torch
from models import get_model, loaded, look, train
torch.manual_seed(0)
here = lambda f: f()
def show(get, name, *calls): print([call(lambda: look(get(name))) for call in calls])
get_model(""), show(get_model, "", there, alone, here)
alone(lambda: get_model(0) and None), show(get_model, 0, alone, there, here)
for get in get_model, loaded:
    get("a").eval(), show(get, "a", there, alone)
    get("a").load_state_dict({k: v * 2 for k, v in get("a").state_dict().items()})
    show(get, "a", there, alone)
    print(alone(lambda: train(get("b"))), alone(lambda: train(get("b"))))
    show(get, "b", here, there)
there(lambda: loaded("c").eval() and None), show(loaded, "c", here, alone, there)
loaded("d")
print(there(lambda: train(loaded("d"))))
loaded("d").zero_grad(), park()
print(there(lambda: train(loaded("d"))))
model = get_model("global")
print(there(lambda: train(model)), there(lambda: look(get_model("global"))))
apply = (lambda _, f, x: f(None, x)) if learn is None else gpud.apply
print(apply(learn, lambda _, it: (train(it), look(get_model("passed"))), get_model("passed")))
show(get_model, "passed", here, there)
own = functools.cache(lambda name: torch.nn.Linear(2, 1))
there(lambda: own and None), own(1).eval(), show(own, 1, there)
own(1).load_state_dict(loaded("a").state_dict()), show(own, 1, there)
print(alone(lambda: train(own(2)))), show(own, 2, here, there)
"""


@pytest.mark.slow
def test_a_cached_model_is_loaded_switched_and_trained(tmp_path):
    compare(tmp_path, USING, warnings=2, models=MODELS)
