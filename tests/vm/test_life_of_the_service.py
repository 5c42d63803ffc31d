"""The system service, from an upgrade of the last release through reboots to its removal."""

import pytest
from guest import SERVICE
from support import eventually

OLD, NEW = "/opt/old/bin/gpud", "/opt/new/bin/gpud"
KEPT = "/var/lib/gpud-supervisor/kept"


@pytest.fixture
def installed(guest):
    guest.root(f"{NEW} install; {NEW} stop --force")


def add(guest, user, *names, **options):
    return guest.ask(user, f"answer([gpud.attach(name).add() for name in {names}])", **options)


def put(guest, user, **options):
    return guest.user(user, "echo $USER > data; gpud put data", **options)


def states(guest):
    return {each["name"]: each["state"] for each in guest.status()["learners"]}


def losses(guest):
    return {each["name"]: each["cause"] for each in guest.status()["lost"]}


def test_an_upgrade_keeps_learners_handles_and_a_running_command(guest, released):
    guest.root(f"{OLD} install")
    source = """
        gpud.learner(Counter, 10, name="running", keep=True)
        gpud.park(gpud.learner(Counter, 20, name="parked", keep=True))
        gpud.learner(Counter, 30, name="untouched", keep=True)
    """
    guest.python("alice", source, release="old")
    handle = put(guest, "bob", release="old")
    command = "gpud run -- sh -c 'touch began; cat fifo'"
    guest.user("bob", f"mkfifo fifo; ({command}; echo $?) > out 2>&1 &", release="old")
    guest.until("test -e /home/bob/began")

    assert "is serving" in guest.root(f"{NEW} install")
    guest.root("echo through > /home/bob/fifo")
    guest.until("test $(wc -l < /home/bob/out) -ge 2")
    assert guest.root("cat /home/bob/out") == "through\n0"
    assert add(guest, "alice", "running", "parked", release="old") == [11, 21]
    rules = guest.ask("alice", "answer(gpud.attach('parked').rules())", release="old")
    assert "/user-1000.slice/" in rules["cgroups"]

    # Alice upgrades her package too. A worker of the last release has no scope.
    guest.root("rm -r /opt/old/site/gpud; cp -a /opt/new/site/gpud /opt/old/site")
    guest.shut_down()
    guest.boot()
    assert add(guest, "alice", "running", "parked", "untouched") == [12, 22, 31]
    assert guest.user("bob", f"gpud get {handle} -o -") == "bob"


def test_learners_outlast_the_last_logout_whatever_logind_removes(guest, installed):
    guest.configure_logind(kills=True)
    source = """
        learn = gpud.learner(Counter, 1, name="net", keep=True)
        learn.data = gpud.share("shared")
        open("/dev/shm/named", "w")
    """
    assert guest.python("alice", source) == ""
    guest.wait_for_last_logout("alice")
    guest.until("test ! -e /dev/shm/named")
    assert states(guest) == {"net": "ready"}
    assert guest.ask("alice", "learn = gpud.attach('net'); answer(learn.data)") == "shared"
    guest.configure_logind(kills=False)


def test_a_reboot_brings_back_what_was_kept_and_lists_the_rest(guest, installed):
    source = """
        gpud.park(gpud.learner(Counter, 10, name="parked", keep=True))
        gpud.learner(Counter, 20, name="idle", keep=True)
    """
    guest.python("alice", source, before="ulimit -n 500; nice -n 7")
    handle = put(guest, "alice")
    source = """
        gpud.learner(Counter, 30, name="bobs", keep=True)
        not_kept = gpud.learner(Counter, name="not kept")
        gpud.learner(Counter, name="busy", keep=True).spin("spinning")
    """
    guest.python("bob", source, before="> out 2>&1 setsid --fork")
    guest.until("test -e /home/bob/spinning")
    # So that the shutdown has to start fork servers too.
    guest.root(f"systemctl restart {SERVICE}")
    guest.shut_down()
    guest.boot()

    assert states(guest) == {"parked": "parked", "idle": "parked", "bobs": "parked"}
    assert losses(guest) == {
        "busy": "it could not be parked when the machine shut down: it was in a call"
    }
    assert "ended: busy" in guest.user("bob", "gpud status")
    assert "it was in a call" in guest.python("bob", "gpud.attach('busy')", succeeds=False)

    alices = next(each["id"] for each in guest.status()["learners"] if each["name"] == "idle")
    for refusal in [
        guest.python("bob", f"gpud.attach({alices!r}).add()", succeeds=False),
        guest.user("bob", f"gpud get {handle} -o -", succeeds=False),
    ]:
        assert "belongs to user 1000" in refusal
    for file in guest.root(f"find {KEPT} -type f -name '*{alices}*'").split():
        assert "Permission denied" in guest.user("bob", f"cat {file}", succeeds=False)
        assert "Permission denied" in guest.user("alice", f"echo >> {file}", succeeds=False)

    assert add(guest, "alice", "parked", "idle") == [11, 21]
    assert add(guest, "bob", "bobs") == [31]
    assert guest.user("alice", f"gpud get {handle} -o -") == "alice"
    rules = guest.ask("alice", "answer(gpud.attach('idle').rules())")
    assert (rules["uid"], rules["nice"], rules["files"]) == (1000, 7, [500, 500])
    assert "/user-1000.slice/" in rules["cgroups"]


def test_a_power_cut_loses_nothing_that_was_reported_as_saved(guest, installed):
    guest.root("sync")
    handle = put(guest, "bob")
    source = """
        gpud.learner(Counter, name="running", keep=True)
        learn = gpud.learner(Counter, 10, name="parked", keep=True)
        learn.hold(20)
        gpud.park(learn)
    """
    guest.python("alice", source)

    def are_saved():
        status = guest.status()
        parked = [each for each in status["learners"] if each["name"] == "parked"]
        return all(each["disk"]["saved"] for each in [*parked, *status["handles"]])

    eventually(are_saved)
    guest.cut_power()
    guest.boot()
    assert states(guest) == {"parked": "parked"}
    assert losses(guest) == {"running": "it was running when the machine went down"}
    whole = "lambda it: [it.count, it.held == [b'x' * (20 << 20)]]"
    assert guest.ask("alice", f"answer(gpud.apply(gpud.attach('parked'), {whole}))") == [10, True]
    assert guest.user("bob", f"gpud get {handle} -o -") == "bob"


def test_with_cgroup_v1_the_slices_limits_hold_too(guest, installed):
    guest.shut_down()
    guest.boot("systemd.unified_cgroup_hierarchy=0")
    guest.user("alice", "gpud run true")
    guest.root("systemctl set-property --runtime user-1000.slice MemoryMax=200M")
    source = """
        learn = gpud.learner(Counter)
        cgroups = learn.rules()["cgroups"]
        try:
            learn.hold(250)
        except gpud.WorkerDied as error:
            answer([error.out_of_memory, cgroups])
    """
    is_oom, cgroups = guest.ask("alice", source)
    assert is_oom
    for controller in ("memory", "pids", "cpu,cpuacct", ""):
        assert f":{controller}:/user.slice/user-1000.slice/gpud-supervisor-" in cgroups


def test_uninstall_refuses_while_something_is_kept_and_then_leaves_nothing(guest, installed):
    guest.python("alice", "gpud.park(gpud.learner(Counter, name='net', keep=True))")
    guest.shut_down()
    guest.boot()
    guest.root(f"systemctl stop gpud-supervisor.socket {SERVICE}")
    assert "net (l-" in guest.root(f"{NEW} uninstall", succeeds=False)
    guest.root(f"{NEW} stop --force; {NEW} uninstall")
    guest.until("test -z \"$(systemctl list-units --all --no-legend 'gpud-supervisor*')\"")
    assert guest.root("grep -hs ^gpud /proc/[0-9]*/comm || true") == ""
    left = guest.root("find /etc /usr/local /run /var/lib -path '*gpud-supervisor*' -type f")
    assert [each for each in left.split() if "/usage/" not in each] == []
    assert '"/run/user/1000/' in guest.user("alice", "gpud run true; gpud status --json")
