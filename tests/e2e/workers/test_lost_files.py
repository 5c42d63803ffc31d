"""A daemon whose files are removed under it, and one that starts with much to adopt."""

import shutil
import signal

import gpud
import psutil
import pytest
from support import PATIENCE, cli, script, start_script, status, wait_for_exit

KEEP = "gpud.learner(dict, kwargs={'steps': 7}, name='net', keep=True)"
READ = "print(gpud.attach('net')['steps'])"


def kill_daemon(how=signal.SIGKILL):
    pid = status()["daemon"]["pid"]
    psutil.Process(pid).send_signal(how)
    wait_for_exit(pid)


@pytest.mark.parametrize("removed", ["directory", "socket"])
def test_a_daemon_makes_its_removed_files_again(on_demand, removed):
    script(KEEP)
    pid = status()["daemon"]["pid"]
    for _ in range(2):
        shutil.rmtree(on_demand.parent) if removed == "directory" else on_demand.unlink()
        assert script(READ) == "7\n"
    assert status()["daemon"]["pid"] == pid
    # The reply to this waits for the holder, which has been replaced.
    cli("put", __file__)
    kill_daemon()
    assert script(READ) == "7\n"
    cli("destroy", "net")


@pytest.mark.parametrize("order", ["removed first", "killed first"])
def test_learners_are_adopted_although_the_holders_socket_was_removed(on_demand, order):
    script(KEEP)
    script("gpud.park(gpud.learner(list, [1], name='parked', keep=True))")
    daemon = psutil.Process(status()["daemon"]["pid"])
    if order == "removed first":
        shutil.rmtree(on_demand.parent)
    daemon.terminate()
    wait_for_exit(daemon.pid)
    shutil.rmtree(on_demand.parent, ignore_errors=True)
    assert script(READ + "; print(gpud.attach('parked')[0])") == "7\n1\n"
    assert on_demand.with_suffix(".sock.hold").exists()
    cli("destroy", "--all")


def test_clients_are_served_while_the_user_is_logged_out(on_demand, folder):
    script(KEEP)
    learn = gpud.learner(list)
    gpud.park(learn)
    shutil.rmtree(folder)
    try:
        assert (len(learn), gpud.isolated(abs)(gpud.share(-1))) == (0, 1)
        assert script(READ) == "7\n"
        assert not folder.exists()
    finally:
        folder.mkdir()
    cli("destroy", "--all")
    assert on_demand.exists()


def test_no_second_daemon_starts_beside_one_that_has_lost_its_files(serve, folder):
    daemon = serve()
    learn = gpud.learner(dict)
    for file in ("s", "s.lock", "s.hold"):
        (folder / file).unlink()
    assert "already serving" in cli("serve", check=False).stderr
    assert (status()["daemon"]["pid"], len(learn)) == (daemon.pid, 0)


def test_a_daemon_that_starts_on_demand_adopts_thousands_of_handles(on_demand):
    client = start_script("""
        handles = [gpud.share(number) for number in range(2000)]
        print(flush=True), input()
        print(len(gpud.status().handles), gpud.isolated(abs)(handles[-1]))
        """)
    client.stdout.readline()
    kill_daemon()
    assert client.communicate("\n", timeout=PATIENCE) == ("2000 1999\n", "")
