"""When a notebook's globals and definitions travel again, and when they are let go."""

from support import script


def test_a_definition_that_has_been_replaced_is_let_go_on_both_sides(no_torch):
    source = """
        import gc, weakref
        learn, here = gpud.learner(list), []
        for number in range(5):
            exec(f"def step(): return {number}\\nclass Model: size = {number}")
            here += weakref.ref(step), weakref.ref(Model)
            def note(there, *definitions):
                there += map(weakref.ref, definitions)
                return step(), Model.size
            assert gpud.apply(learn, note, step, Model) == (number, number)
        def count(references):
            gc.collect()
            return sum(each() is not None for each in references)
        print(count(here), gpud.apply(learn, count))
    """
    assert script(source) == "2 2\n"


def test_a_local_backward_pass_does_not_reset_the_workers_model():
    source = """
        import torch
        net = torch.nn.Linear(1, 1)
        net.bias.data.zero_()
        def count(_):
            return net.bias.data.add_(1).item()
        learn = gpud.learner(dict)
        gpud.apply(learn, count)
        net(torch.ones(1)).backward()
        print(gpud.apply(learn, count))
    """
    assert script(source) == "2.0\n"


def test_classes_of_one_name_are_each_followed(no_torch):
    source = """
        first, second = (type("Settings", (), {"rate": 1}) for _ in range(2))
        learn = gpud.learner(list)
        learn.append(first), learn.append(second)
        for rate in range(1000, 1004):
            first.rate = rate
        print(gpud.apply(learn, lambda both: [each.rate for each in both]))
    """
    assert script(source) == "[1003, 1]\n"


def test_a_global_whose_name_is_computed_is_fetched_and_then_followed(no_torch):
    source = """
        import multiprocessing, sys, timeit
        def small_net(): return WIDTH
        def ask(_, text): return eval(text)
        def run(_, text): exec(text, globals())
        def look(_, name):
            return globals().get(name), name in globals(), getattr(sys.modules[__name__], name, 0)
        def build(_, size): return globals()[f"{size}_net"]()
        def search(_, start): return {n: v for n, v in globals().items() if n.startswith(start)}
        def put(_, name, value): globals()[name] = value
        class Table:
            def query(self, text): return sys._getframe(1).f_globals[text.partition("@")[2]]
        def select(_): return Table().query("as in pandas, rows > @LEAST")
        LEAST = 5
        def time(_, text): return timeit.timeit(text, globals=globals(), number=1) > 0
        def program(call):
            global WIDTH, rate, log, count, total, size_a, size_b, timed
            WIDTH, rate, log, count, total, size_a, size_b, timed = 3, 1, [], 0, 0, 1, 2, []
            seen = [call(look, "rate"), call(look, "nothing"), call(build, "small"), call(select)]
            rate = 2
            call(ask, " log.append([rate for _ in text[:1]])"), call(run, "count += 1")
            call(put, "total", 9), call(time, "timed.append(1)")
            return seen, log, count, total, timed, call(search, "size_")
        learn, local = gpud.learner(dict), program(lambda f, *args: f(None, *args))
        for _ in range(2):
            assert program(lambda *args: gpud.apply(learn, *args)) == local
            gpud.park(learn)
        assert program(lambda f, *args: gpud.isolated(f)(None, *args)) == local

        def in_a_child(_, name):
            with multiprocessing.get_context("fork").Pool(1) as pool:
                return pool.apply(look, (None, name))
        late = 1
        assert gpud.apply(learn, in_a_child, "nothing") == (None, False, 0)
        try:
            gpud.apply(learn, in_a_child, "late")
        except gpud.TransferError as error:
            print(error.hint)
    """
    assert 'globals()["late"]' in script(source)
