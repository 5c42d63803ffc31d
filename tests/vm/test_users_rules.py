"""The system service keeps each user's workers to that user's rules."""

import json

import pytest
from guest import SERVICE

#: A caller that has given up some of what its login has.
MODEST = "ulimit -Sn 300; ulimit -Hn 500; nice -n 7"


@pytest.fixture(scope="module", autouse=True)
def service(guest):
    guest.root("echo 'alice - memlock unlimited' > /etc/security/limits.d/alice.conf")
    assert "is serving on /run/gpud-supervisor/" in guest.root("/opt/new/bin/gpud install")
    with guest.logged_in("alice"), guest.logged_in("bob"):
        yield


@pytest.fixture(autouse=True)
def nothing_stays(guest):
    yield
    guest.root("""
        systemctl revert user-1000.slice
        systemctl set-property --runtime user-1000.slice MemoryMax=infinity TasksMax=infinity
        /opt/new/bin/gpud stop --force
    """)


def assert_modest(rules):
    assert (rules["uid"], rules["nice"], rules["files"]) == (1000, 7, [300, 500])
    assert rules["locked"] == [-1, -1], "more than the service has, from limits.conf"
    assert "/user.slice/user-1000.slice/gpud-supervisor-" in rules["cgroups"]


def assert_fork_servers_are_modest(guest):
    found = guest.root("""
        for each in $(grep -ls 'import fork_serve[r]' /proc/[0-9]*/cmdline | xargs dirname); do
            echo $(cut -d' ' -f19 $each/stat; grep 'open files' $each/limits; cat $each/cgroup)
        done
    """)
    expected = "7 Max open files 300 500 files 0::/user.slice/user-1000.slice/"
    assert {line[: len(expected)] for line in found.splitlines()} == {expected}


def test_two_users_share_one_daemon_and_keep_their_own(guest):
    make = "learn = gpud.learner(Counter, name='net', keep=True); answer(gpud.info(learn).id)"
    alices = guest.ask("alice", make)
    assert guest.python("bob", make).count("\n") == 0, "no word of lingering"
    assert sorted(each["uid"] for each in guest.status()["learners"]) == [1000, 1001]
    assert "belongs to user 1000" in guest.user("bob", f"gpud destroy {alices}", succeeds=False)
    rules = guest.ask("bob", "answer(gpud.attach('net').rules())")
    assert (rules["uid"], rules["nice"]) == (1001, 0)
    assert rules["locked"] != [-1, -1] and "/user-1001.slice/" in rules["cgroups"]


def test_every_kind_of_worker_has_its_callers_slice_nice_and_ulimits(guest):
    source = """
        learn = gpud.learner(Counter, name="net", keep=True)
        assert gpud.info(learn).cold_reason is None
        answer(learn.rules())
    """
    assert_modest(guest.ask("alice", source, before=MODEST))
    assert_fork_servers_are_modest(guest)

    command = "gpud run -- python3 -c 'from guest_work import *; answer(rules())'"
    assert_modest(json.loads(guest.user("alice", f"{MODEST} {command}")))

    # After a restart, the only fork server is the one for the trial worker of root's parking.
    guest.root(f"systemctl restart {SERVICE}")
    guest.root(f"/opt/new/bin/gpud park {guest.status()['learners'][0]['id']}")
    assert_fork_servers_are_modest(guest)
    assert_modest(guest.ask("alice", "answer(gpud.attach('net').rules())"))


def test_memory_max_covers_a_users_workers_together_and_is_named(guest):
    guest.root("systemctl set-property user-1000.slice MemoryMax=300M")
    source = """
        large, small = gpud.learner(Counter), gpud.learner(Counter)
        large.hold(170)
        small.hold(90)
        try:
            large.add()
        except gpud.WorkerDied as error:
            answer([error.out_of_memory, error.cause, error.receipt.verified, small.add()])
    """
    is_oom, cause, is_verified, count = guest.ask("alice", source)
    assert (is_oom, is_verified, count) == (True, True, 1)
    assert "300.0 MiB of host memory, which is MemoryMax of user-1000.slice" in cause
    assert guest.ask("bob", "answer(gpud.learner(Counter).hold(350))") is None


def test_tasks_max_covers_commands(guest):
    guest.user("alice", "gpud run true")
    guest.root("systemctl set-property user-1000.slice TasksMax=40")
    forks = "import subprocess as s; [s.Popen(['sleep', '999']) for _ in range(40)]"
    refusal = guest.user("alice", f'gpud run -- python3 -c "{forks}"', succeeds=False)
    assert "Resource temporarily unavailable" in refusal
    assert guest.status()["learners"] == []


def test_a_restart_keeps_a_call_and_cgroup_kill_still_ends_the_tree(guest):
    guest.user("alice", "mkfifo fifo")
    source = """
        import subprocess
        learn = gpud.learner(Counter, name="net", keep=True)
        gpud.apply(learn, lambda _: subprocess.run("setsid sleep 999 &", shell=True).returncode)
        print(learn.wait_for("fifo"), learn.add(), flush=True)
    """
    guest.python("alice", source, before="> out 2>&1 setsid --fork")
    guest.root(f"""
        exec 3> /home/alice/fifo
        systemctl restart {SERVICE}
        systemctl daemon-reload
        echo -n through >&3
    """)
    guest.until("test -s /home/alice/out")
    assert guest.root("cat /home/alice/out") == "through 1"

    # With its keeper gone and no daemon as its parent, only the cgroup knows the tree.
    pid = guest.status()["learners"][0]["pid"]
    cgroup = "/sys/fs/cgroup" + guest.root(f"cut -d: -f3 /proc/{pid}/cgroup")
    assert len(guest.root(f"cat {cgroup}/cgroup.procs").split()) == 2
    guest.root(f"kill -KILL $(cut -d' ' -f4 /proc/{pid}/stat)")
    guest.until(f"test ! -e {cgroup}")


def test_nothing_is_left_in_the_slices(guest):
    guest.user("alice", "gpud run true; gpud run true")
    scopes = "systemctl list-units --all --no-legend 'gpud-supervisor-*.scope'"
    assert len(guest.root(scopes).splitlines()) == 1
    guest.root("/opt/new/bin/gpud stop")
    guest.until(f'test -z "$({scopes})"')


def test_a_worker_that_cannot_enter_its_slice_does_not_start(guest):
    guest.root("mv /usr/bin/systemd-run /root")
    try:
        refusal = guest.user("alice", "gpud run touch ran", succeeds=False)
    finally:
        guest.root("mv /root/systemd-run /usr/bin")
    assert "cannot enter user-1000.slice: systemd-run failed" in refusal
    guest.root("test ! -e /home/alice/ran")
