"""The system service from the last release to its removal."""

OLD, NEW = "/opt/old/bin/gpud", "/opt/new/bin/gpud"


def add(guest, user, name):
    return guest.ask(user, f"answer(gpud.attach({name!r}).add())")


def test_an_upgrade_keeps_learners_and_a_running_command(guest, released):
    guest.root(f"{OLD} install")
    source = """
        gpud.learner(Counter, 10, name="running", keep=True)
        gpud.park(gpud.learner(Counter, 20, name="parked", keep=True))
    """
    guest.python("alice", source, release="old")
    handle = guest.user("bob", "mkfifo fifo; echo bobs > data; gpud put data", release="old")
    guest.user("bob", "(gpud run cat fifo; echo $?) > out 2>&1 &", release="old")
    guest.until("grep -sx cat /proc/[0-9]*/comm | grep cat")

    assert "is serving" in guest.root(f"{NEW} install")
    guest.root("echo through > /home/bob/fifo")
    guest.until("test $(wc -l < /home/bob/out) -ge 2")
    assert guest.root("cat /home/bob/out") == "through\n0"
    assert guest.user("bob", f"gpud get {handle} -o -") == "bobs"
    assert (add(guest, "alice", "running"), add(guest, "alice", "parked")) == (11, 21)
    rules = guest.ask("alice", "answer(gpud.attach('parked').rules())")
    assert "/user-1000.slice/" in rules["cgroups"]
    guest.root(f"{NEW} stop --force")
