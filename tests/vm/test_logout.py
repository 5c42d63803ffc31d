"""A user's own daemon outlasts the last logout, or `keep=True` says what that takes."""

import pytest

KEEP = "learn = gpud.learner(Counter, 41, name='net', keep=True); print(gpud.info(learn).pid)"
ADD = "answer(gpud.attach('net').add())"
#: A desktop starts its terminals as units of the user's systemd.
IN_A_DESKTOP = "systemd-run --user --scope --quiet"
#: What GNOME adds for an application, such as an editor, and for a tab of its own terminal.
IN_AN_EDITOR = f"{IN_A_DESKTOP} -p PartOf=graphical-session.target -p TimeoutStopSec=5s"
IN_A_TAB = f"{IN_A_DESKTOP} -p KillMode=process"


@pytest.fixture(autouse=True)
def nothing_stays(guest):
    guest.configure_logind(kills=False)
    yield
    guest.user("alice", "gpud stop --force || true; gpud uninstall --user")
    guest.root("loginctl disable-linger alice")
    guest.wait_for_last_logout("alice")
    guest.root("rm -rf /home/alice/.local")


def keep(guest, **options):
    """Returns the worker's pid, and what was said."""
    *said, pid = guest.python("alice", KEEP, **options).splitlines()
    return int(pid), "\n".join(said)


def assert_outlasts_logout(guest, pid):
    guest.until("! loginctl show-user alice --property=State | grep -E 'active|online'")
    assert guest.ask("alice", ADD) == 42
    guest.root(f"kill -0 {pid}")


def assert_ends_at_logout(guest, pid):
    guest.wait_for_last_logout("alice")
    guest.until(f"! kill -0 {pid}")


def test_a_daemon_on_demand_outlasts_the_logout_by_default_and_nothing_is_said(guest):
    guest.user("alice", "true")
    with guest.logged_in("alice"):
        pid, said = keep(guest)
        guest.user("alice", "touch /dev/shm/alices")
    assert said == ""
    assert_outlasts_logout(guest, pid)
    # Its login stays, as "closing", so logind removes nothing.
    guest.root("test -e /dev/shm/alices -a -S /run/user/1000/gpud-supervisor/gpud.sock")


@pytest.mark.parametrize("where", ["service", "desktop", "killed login"])
def test_lingering_is_named_where_it_is_needed_and_then_is_enough(guest, where):
    guest.configure_logind(kills=where == "killed login")
    options = {"before": IN_A_DESKTOP} if where == "desktop" else {}
    with guest.logged_in("alice"):
        if where == "service":
            assert "loginctl enable-linger" in guest.user("alice", "gpud install --user")
        pid, said = keep(guest, **options)
        assert "will stop at your last logout" in said and "`loginctl enable-linger`" in said
        # The login that started the daemon has ended, and this is not the last one yet.
        assert guest.ask("alice", "answer(gpud.learner(Counter).add())") == 1
        guest.root(f"kill -0 {pid}")
    assert_ends_at_logout(guest, pid)

    with guest.logged_in("alice"):
        assert guest.ask("alice", ADD) == 42, "it was idle, and so was parked"
        guest.user("alice", "gpud stop --force")
        guest.root("loginctl enable-linger alice")
        pid, said = keep(guest, **options)
    assert said == ""
    assert_outlasts_logout(guest, pid)


def test_lingering_is_enough_in_an_application_that_ends_with_the_desktop(guest):
    guest.root("loginctl enable-linger alice")
    guest.user("alice", "systemd-run --user --property=BindsTo=graphical-session.target sleep 1d")
    pid, said = keep(guest, before=IN_AN_EDITOR)
    assert said == ""
    log_out = """
        systemctl --user stop graphical-session.target
        while systemctl --user list-jobs --no-legend | grep stop; do sleep 0.5; done
    """
    guest.user("alice", log_out)
    assert_outlasts_logout(guest, pid)


def test_a_daemon_that_is_started_by_hand_says_that_it_ends_with_its_login(guest):
    guest.configure_logind(kills=True)
    serve = """
        gpud serve > /dev/null 2>&1 &
        until test -S $XDG_RUNTIME_DIR/gpud-supervisor/gpud.sock; do sleep 0.2; done
    """
    with guest.logged_in("alice"):
        pid, said = keep(guest, before=serve)
        assert "will stop with the login that started your daemon" in said
        guest.until(f"! kill -0 {pid}")


@pytest.mark.parametrize("where", ["login", "desktop", "tab", "service"])
def test_a_reboot_parks_the_idle_learners_of_a_users_daemon(guest, where):
    if where != "login":
        guest.root("loginctl enable-linger alice")
    if where == "service":
        guest.user("alice", "gpud install --user")
    keep(guest, before={"desktop": IN_A_DESKTOP, "tab": IN_A_TAB}.get(where, ""))
    guest.shut_down()
    guest.boot()
    assert guest.ask("alice", ADD) == 42
    assert "timed out" not in guest.root("journalctl --boot=-1"), "nothing held the shutdown up"
