"""What the last release kept in memory is written to disk by this one."""

import contextlib
import signal

import psutil
import pytest
import release
from disks import signal_all
from support import eventually, wait_for_exit


@pytest.mark.slow
def test_what_the_last_release_kept_outlasts_a_shutdown_after_the_upgrade(folder):
    with contextlib.closing(release.Installation(folder, {"GPUD_PRELOAD": ""})) as site:
        site.start_daemon()
        site.script("""
            gpud.park(gpud.learner(list, ["parked"], name="parked", keep=True))
            gpud.learner(list, ["idle"], name="idle", keep=True)
        """)
        (folder / "data").write_text("handle")
        handle = site.cli("put", "data").stdout.strip()
        processes = psutil.Process(site.json("status")["daemon"]["pid"]).children(recursive=True)
        site.upgrade()
        site.end_daemon()
        site.start_daemon()
        eventually(lambda: site.json("status")["learners"][0]["disk"]["saved"])

        daemon = psutil.Process(site.json("status")["daemon"]["pid"])
        daemon.send_signal(signal.SIGPWR)
        wait_for_exit(daemon.pid)
        signal_all(processes, signal.SIGKILL)
        wait_for_exit(*(each.pid for each in processes))
        site.end_daemon()
        site.start_daemon()
        assert site.cli("get", handle, "-o", "-").stdout == "handle"
        found = site.script('print(gpud.attach("parked")[0], gpud.attach("idle")[0])')
        assert found == "parked idle\n"
