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
