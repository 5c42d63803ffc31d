"""What will happen when a later release is installed in the place of this one."""

import shutil
from pathlib import Path

import gpud
import pytest
from support import GPUD, cli, finish, script, start_script

COUNTER = """
        class Counter:
            count = 0
            def add(self):
                self.count += 1
                return self.count
"""


@pytest.fixture
def package(serve, tmp_path, monkeypatch):
    """A copy of gpud that clients and workers import, and that a test may change."""
    serve()
    shutil.copytree(Path(gpud.__file__).parent, tmp_path / "gpud")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("GPUD_BINARY", GPUD)
    return tmp_path / "gpud"


def raise_version(package):
    with open(package / "_wire/greeting.py", "a") as file:
        file.write("VERSION += 1\nANSWER = str(VERSION).encode()\n")


def keep_a_counter(more=""):
    script(f"""{COUNTER}
        learn = gpud.learner(Counter, name="counter", keep=True)
        learn.add()
        {more}
    """)


def test_a_worker_can_report_and_park_after_its_files_have_gone(package):
    keep_a_counter()
    package.rename(package.with_name("away"))
    assert "counter" in cli("memory", "counter").stdout
    cli("park", "counter")
    package.with_name("away").rename(package)
    assert script("print(gpud.attach('counter').add())") == "2\n"


def test_a_newer_client_moves_the_learner_to_its_release(package):
    keep_a_counter()
    raise_version(package)
    client = start_script("print(gpud.attach('counter').add())")
    out, err = client.communicate()
    assert out == "2\n" and "another release of gpud" in err


def test_a_learner_that_would_lose_something_by_that_is_left_as_it_was(package):
    keep_a_counter("""import threading
        forever = {"target": lambda: threading.Event().wait(), "daemon": True}
        gpud.apply(learn, lambda _: threading.Thread(**forever).start())""")
    raise_version(package)
    _, err = start_script("gpud.attach('counter')").communicate()
    assert "another release of gpud" in err and "would lose the running thread" in err
    cli("park", "counter", "--with-loss")
    assert script("print(gpud.attach('counter').add())") == "2\n"


def test_an_older_client_is_refused_and_its_learner_can_be_saved_from_another(package):
    client = start_script(f"""{COUNTER}
        learn = gpud.learner(Counter)
        learn.add(), learn.purge()
        print(gpud.info(learn).id)
        input()
        for use in learn.add, lambda: gpud.learner(Counter):
            try:
                use()
            except gpud.DaemonError as error:
                print("has been upgraded" in str(error))
        input()
    """)
    learner = client.stdout.readline().strip()
    raise_version(package)
    print(file=client.stdin, flush=True)
    assert [client.stdout.readline() for _ in range(2)] == ["True\n"] * 2
    assert script(f"print(gpud.fetch(gpud.attach({learner!r})).count)") == "1\n"
    print(file=client.stdin, flush=True)
    finish(client)
