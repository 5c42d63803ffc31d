"""What a module's function keeps in its closure, attributes or defaults is shared as a variable."""

import pytest
from test_never_silent import run

KEEPERS = """
import contextlib, functools, itertools
def attribute():
    attribute.n = getattr(attribute, "n", 0) + 1
    return attribute.n
def default(seen=[], *, named={}):
    seen.append(1), named.update({len(named): 1})
    return len(seen) + len(named)
def make():
    n, log = 0, []
    def count():
        nonlocal n
        n += 1
        log.append(n)
        return n, len(log)
    return count
closure, later = make(), None
def by_name(): return closure(), later()
def memoize(f):
    memo = {}
    @functools.wraps(f)
    def wrapper():
        wrapper.calls += 1
        return memo.setdefault(wrapper.calls // 2, f()), len(memo)
    wrapper.calls = 0
    return wrapper
@memoize
def decorated(ids=itertools.count()): return next(ids)
@contextlib.contextmanager
def block(entered=[]): yield entered.append(1) or len(entered)
def in_library():
    with block() as n: return n
class Box:
    @staticmethod
    def static(seen=[]): return seen.append(1) or len(seen)
    def add(self):
        self.n = getattr(self, "n", 0) + 1
        return self.n
bound = Box().add
partial = functools.partial(default, [])
def others(): return bound(), partial()
ALL = "attribute default closure by_name decorated in_library Box.static others".split()
"""
PROGRAM = """
        import here, there
        def program(home, calls):
            home.later = home.make()
            functions = [eval(name, vars(home)) for name in home.ALL]
            return [[call(f) for f in functions] for call in calls]
        def local(f): return f()
        def remote(f): return gpud.apply(learn, lambda _, f: f(), f)
        def check(*calls):
            for found, expected in zip(program(there, calls), program(here, [local] * len(calls))):
                assert found == expected, (found, expected)
        learn = gpud.learner(dict)
"""


def test_both_sides_count_as_local_code_would(no_torch, tmp_path):
    source = "        check(local, remote, remote, local, remote, local)"
    assert run(tmp_path, PROGRAM + source, here=KEEPERS, there=KEEPERS) == []


@pytest.mark.slow
def test_isolated_calls_and_a_parked_learner_do_too(no_torch, tmp_path):
    source = """
        def alone(f): return gpud.isolated(local)(f)
        def parked(f): return gpud.park(learn), remote(f)
        check(remote, alone, local, lambda f: parked(f)[1], local)
    """
    assert run(tmp_path, PROGRAM + source, here=KEEPERS, there=KEEPERS) == []


def test_undoing_a_calls_change_reaches_the_worker(no_torch, tmp_path):
    log = "LOG = []\ndef add(_): return LOG.append(1) or len(LOG)"
    source = """
        import log
        learn = gpud.learner(dict)
        print([(gpud.apply(learn, log.add), log.LOG.clear())[0] for _ in range(6)])
    """
    assert run(tmp_path, source, log=log) == ["[1, 1, 1, 1, 1, 1]"]
