"""When a learner with `recover` takes its snapshots."""

import types

from gpud._runtime import recovery


def test_a_failed_snapshot_is_tried_again_soon_but_in_a_twentieth_of_the_time(monkeypatch):
    now, attempts = [0], []
    monkeypatch.setattr(recovery, "time", types.SimpleNamespace(monotonic=lambda: now[0]))

    def take(_is_first):
        attempts.append(now[0])
        now[0] += 1
        return len(attempts) not in (2, 3)

    schedule = recovery.Schedule(300, take)
    while now[0] < 700:
        schedule.is_behind = True
        schedule.catch_up()
        now[0] += 1
    assert attempts == [0, 301, 322, 343, 644]
