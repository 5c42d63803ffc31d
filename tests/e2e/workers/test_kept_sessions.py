"""Kept learners as the bridge offers them."""

import gpud
import pytest
from gpud._client import session
from gpud._mirror.environment import Environment
from support import cli, status


def create(**fields):
    return session.current().ask("create", request=Environment().request | {"keep": True} | fields)


def test_a_kept_learner_outlives_its_client_and_the_daemon(serve, monkeypatch):
    daemon = serve()
    made = create(name="net")
    (own,) = [each["id"] for each in status()["sessions"] if not each["kept"]]
    assert (made["kept"], made["session"]) == (True, own)
    session.current().close()
    daemon.process.kill()
    daemon.process.wait()
    daemon.start()

    monkeypatch.setattr(session, "_current", session.Session())
    with session.current().exchange("attach", name="net") as (found, sockets):
        assert (found["id"], found["pid"], len(sockets)) == (made["id"], made["pid"], 1)
    with pytest.raises(gpud.DaemonError, match='the kept learners are "net"'):
        session.current().ask("attach", name="other")
    assert "verified" in cli("destroy", "net").stdout


def test_a_kept_name_is_taken_over_only_on_request(serve):
    serve()
    with pytest.raises(gpud.InvalidRequest, match="needs a name"):
        create()
    first = create(name="net")
    with pytest.raises(gpud.Error, match="already named"):
        create(name="net")
    assert [each["id"] for each in status()["learners"]] == [first["id"]]
    second = create(name="net", replace=True)
    assert [each["id"] for each in status()["learners"]] == [second["id"]]
