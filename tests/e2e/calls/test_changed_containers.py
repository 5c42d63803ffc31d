"""A change to a copy of the learner's container reaches that container, and no other."""

import collections

import gpud
import pytest


class Log:
    def __init__(self):
        self.history, self.old = [], None
        self.counts, self.names = collections.Counter(a=1), collections.UserList("ba")

    def roll(self):
        self.old, self.history = self.history, []

    def get(self, name):
        return getattr(self, name)

    def copy(self):
        return {"fresh": list(self.history), "own": self.history}

    def picture(self):
        return repr(vars(self))


def program(log, park):
    history = log.history
    log.roll()
    history.append(1)
    del history
    yield log.picture()
    history = log.history
    log.roll(), log.roll()
    history.append(2)
    yield log.picture()
    log.counts["a"] += 1
    log.get("counts")["b"] += 2
    log.get("names").append("c")
    yield log.picture()
    log.get("names").sort()
    both = log.copy()
    park(log)
    both["fresh"].append(3), both["own"].append(4), both.clear()
    yield log.picture()


def test_changes_go_where_they_would_in_local_code(no_torch):
    assert list(program(gpud.learner(Log), gpud.park)) == list(program(Log(), id))


def test_sorting_a_returned_list_that_has_grown_since_raises(no_torch):
    log = gpud.learner(Log)
    names = log.get("names")
    gpud.apply(log, lambda log: log.names.append("c"))
    names.sort()
    with pytest.raises(gpud.Error, match="UserList that a call returned"):
        log.picture()
    assert log.names == list("bac")
