"""A wait spins only after short waits, for a bounded time, and while a core is free."""

import os
import select

import pytest
from gpud._wire import spinning


class Quiet:
    """A poll object that never has an event."""

    asked = 0

    def poll(self, timeout):
        self.asked += 1
        return []


def spins(spinner, poll):
    before = poll.asked
    assert spinner.begin() == []
    return poll.asked > before + 1


@pytest.fixture
def clock(monkeypatch):
    """Each reading is 0.1 ms later, and one of two cores is free."""
    now = [0.0]

    def monotonic():
        now[0] += 1e-4
        return now[0]

    monkeypatch.setattr(spinning, "time", type("Clock", (), {"monotonic": monotonic}))
    monkeypatch.setattr(spinning, "_cores", lambda: 2)
    monkeypatch.setattr(spinning, "_running", lambda _: 2)
    monkeypatch.setattr(os, "sched_yield", tuple)
    return now


def test_it_begins_after_short_waits_and_stops_after_a_long_one(clock):
    spinner, found = spinning.Spinner(poll := Quiet()), []
    for _ in range(10):
        found.append(spins(spinner, poll))
        spinner.end()
    assert found == ([False] * 4 + [True]) * 2
    assert clock[0] < 0.013


@pytest.mark.parametrize("running", [3, 0])
def test_it_leaves_a_busy_machine_alone_and_seldom_asks(clock, monkeypatch, running):
    monkeypatch.setattr(spinning, "_running", lambda _: running)
    spinner = spinning.Spinner(poll := Quiet())
    for _ in range(500):
        assert not spins(spinner, poll)
        spinner.end()
    assert 5 < poll.asked < 20


def test_it_gives_an_event_that_has_come():
    reader, writer = os.pipe()
    (poll := select.poll()).register(reader, select.POLLIN)
    os.close(writer)
    spinner = spinning.Spinner(poll)
    assert [spinner.begin() for _ in range(5)][-1] == [(reader, select.POLLHUP)]
    os.close(reader)


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "150000 100000\n"}, 1.5),
        ({"cpu.max": "max 100000\n"}, None),
        ({"cpu.cfs_quota_us": "50000\n", "cpu.cfs_period_us": "100000\n"}, 0.5),
        ({"cpu.cfs_quota_us": "-1\n", "cpu.cfs_period_us": "100000\n"}, None),
        ({}, None),
    ],
)
def test_a_cgroups_quota(tmp_path, files, cores):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert spinning.quota_of(tmp_path) == cores
