"""A lambda and the rest of its module have the same variables, or the call raises."""

import pytest
from test_module_objects import compare
from test_never_silent import run

#: It has a learner, so its lambdas take copies until a worker needs the module.
EXPERIMENT = """
import gpud
own, SEEN, STEP, RATES = gpud.learner(dict), [], 0, [1]
def look(): return len(SEEN), STEP, RATES
def hook():
    def note():
        global STEP
        STEP += 1
        SEEN.append(STEP)
    return note
def reader(): return lambda: RATES[0]
"""


@pytest.mark.usefixtures("no_torch")
def test_a_lambda_uses_its_module_if_the_worker_has_that(tmp_path):
    program = """
from experiment import hook, look
def both(note): return lambda: (note(), look())
def later(note): return lambda: (note(), sys.modules["experiment"].look())
print(there(hook()), alone(both(hook())), there(both(hook())), there(later(hook())), look())
"""
    compare(tmp_path, program, experiment=EXPERIMENT)


def test_a_change_raises_if_the_module_comes_after_the_copies(no_torch, tmp_path):
    source = """
        from experiment import hook, reader
        def use(_, function): return function(), __import__("experiment").look()
        def attempt(*call): return "`def`" in refused(*call, kind=gpud.Conflict)
        learn = gpud.learner(list)
        learn.append(reader())
        print(attempt(gpud.apply, learn, use, hook()), gpud.apply(learn, use, hook()))
        print(gpud.apply(learn, lambda kept: use(0, kept[0])))
        with gpud.Executor(max_workers=1) as pool:
            print(attempt(pool.submit(use, 0, hook()).result))
    """
    expected = ["True (None, (2, 2, [1]))", "(1, (2, 2, [1]))", "True"]
    assert run(tmp_path, source, experiment=EXPERIMENT) == expected
