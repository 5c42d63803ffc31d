"""Seeing who holds what: `gpud usage`, and the metrics."""

import contextlib
import http.client
import json
import os
import pwd
import re
import shutil
import socket
import subprocess
import time
from pathlib import Path

import gpud
import psutil
import pytest
from administration import configure, log, needs_root, reload
from support import PATIENCE, ROOT, cli, eventually, status
from workloads import GIB, MIB, Box, take_gpu, take_host

ME = pwd.getpwuid(os.geteuid())


def usage(*flags, **options):
    return json.loads(cli("usage", "--json", *flags, **options).stdout)


def hours(column):
    return sum(each[column] for each in usage()["users"])


def stored(directory):
    days = sorted(directory.iterdir())
    return [json.loads(line) for day in days for line in day.read_text().splitlines()]


def test_usage_is_memory_over_time_and_survives_a_restart(gpus, folder):
    daemon = gpus.serve()
    assert cli("usage").stdout == "no usage has been recorded yet\n"
    learn = gpud.learner(Box)
    learn.run(take_gpu, 9 * GIB)
    eventually(lambda: hours("idle_gpu_gib_hours"))
    start = time.time()
    first = usage()
    eventually(lambda: usage()["users"] != first["users"])
    moment = time.strftime("%FT%T", time.gmtime(start)) + f"{start % 1:.6f}Z"[1:]
    (mine,) = usage("--since", moment)["users"]
    assert (mine["uid"], mine["name"], mine["cpu_gib_hours"]) == (ME.pw_uid, ME.pw_name, 0)
    assert (
        0 < mine["gpu_gib_hours"] == mine["idle_gpu_gib_hours"] <= 9 * (time.time() - start) / 3600
    )

    before = hours("gpu_gib_hours")
    daemon.process.terminate()
    daemon.process.wait()
    rows = stored(folder / "s.usage")
    assert sum(row["gpu"] for row in rows) == pytest.approx(
        9 * sum(row["end"] - row["start"] for row in rows), rel=0.05
    )
    daemon.start()
    assert hours("gpu_gib_hours") >= before


def test_a_stored_history_is_reported_for_any_period(serve, folder):
    shutil.copytree(ROOT / "daemon/tests/usage/1", folder / "s.usage")
    (folder / "s.usage").chmod(0o700)
    serve()
    zone = {"env": os.environ | {"TZ": "EST5"}}
    assert cli("usage", "--until", "2026-01-03", **zone).stdout == (
        "GiB-hours from 2025-12-31 19:00 EST to 2026-01-03 00:00 EST\n\n"
        "USER     GPU    OF WHICH IDLE  CPU\n"
        "60002    40.00  40.00          0.00\n"
        "root     9.00   2.00           0.00\n"
        "60001    0.00   0.00           1.50\n"
        "(total)  49.00  42.00          1.50\n"
    )
    for since in ("2026-01-01 19:00", "2026-01-02T00:00:00Z", "2026-01-02T01:00+01:00"):
        users = usage("--since", since, **zone)["users"]
        assert [(each["uid"], each["gpu_gib_hours"]) for each in users] == [(60002, 20), (0, 1)]
    for since in ("1h", "90 min ago", "-30m", "today"):
        assert 0 <= time.time() - usage("--since", since)["since"] < 25 * 3600 + PATIENCE
    refusals = {
        "01/02/2026": "either way",
        "7": "no unit",
        "2026-02-30": "day",
        "2999-01-01": "after",
    }
    for since, why in refusals.items():
        assert why in cli("usage", "--since", since, check=False).stderr


@needs_root
def test_a_full_disk_loses_nothing(serve, folder):
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("cannot make a mount namespace")
    disk = folder / "s.usage"
    disk.mkdir()
    fill = f'mount -t tmpfs -o size=4k,mode=700 none {disk} && echo > {disk}/full && exec "$@"'
    config = configure(folder, "access.allow_other_namespaces = true")
    daemon = serve("--config", config, wrapper=["unshare", "--mount", "sh", "-c", fill, "sh"])
    seen = Path(f"/proc/{daemon.pid}/root{disk}")

    def work():
        before = hours("cpu_gib_hours")
        with gpud.learner(Box) as learn:
            learn.run(take_host, 8 * MIB)
            eventually(lambda: hours("cpu_gib_hours") > before)

    work()
    eventually(lambda: "No space left" in log(daemon))
    began = usage()["since"]
    assert hours("cpu_gib_hours") > 0
    os.unlink(f"{seen}/full")
    work()
    eventually(lambda: "is written again" in log(daemon))
    rows = stored(seen)
    assert rows[0]["start"] == began
    assert sum(row["cpu"] for row in rows) / 3600 == pytest.approx(hours("cpu_gib_hours"))


def metrics_port(daemon):
    return int(eventually(lambda: re.findall(r"are on address=127.0.0.1:(\d+)", log(daemon)))[-1])


def fetch(port, path="/metrics", method="GET"):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, PATIENCE)) as line:
        line.request(method, path)
        response = line.getresponse()
        return response.status, response.read().decode()


def scrape(port):
    code, text = fetch(port)
    assert (code, text.endswith("\n# EOF\n")) == (200, True)
    series = [line.rsplit(" ", 1) for line in text.splitlines() if not line.startswith("#")]
    return {name: int(value) for name, value in series}


def listening(daemon):
    connections = psutil.Process(daemon.pid).net_connections("inet")
    return [each.laddr.ip for each in connections if each.status == "LISTEN"]


def test_metrics_are_off_until_asked_for_and_show_each_device_and_user(gpus, folder):
    daemon = gpus.serve("--config", configure(folder, ""))
    learn, data = gpud.learner(Box), gpud.share(b"x" * 1000)
    learn.run(take_gpu, 2 * GIB)
    gpus.set("lost-3")
    assert listening(daemon) == []
    configure(folder, "[metrics]\nlisten = 0")
    reload(daemon)
    found = scrape(metrics_port(daemon))
    assert listening(daemon) == ["127.0.0.1"]
    first, lost = (f'{{device="cuda:{n}",id="{gpus.uuid(n)}"}}' for n in (0, 3))
    me = f'user="{ME.pw_name}",uid="{ME.pw_uid}"'
    assert found.items() >= {
        (f"gpud_device_used_bytes{first}", 2 * GIB),
        (f"gpud_device_total_bytes{first}", 16 * GIB),
        (f"gpud_device_learners{first}", 1),
        (f"gpud_device_up{lost}", 0),
        (f'gpud_user_used_bytes{{{me},kind="gpu"}}', 2 * GIB),
        (f'gpud_user_idle_bytes{{{me},kind="gpu"}}', 2 * GIB),
        (f'gpud_user_learners{{{me},state="ready"}}', 1),
        (f"gpud_user_handle_bytes{{{me}}}", data.nbytes),
    }
    assert f"gpud_device_used_bytes{lost}" not in found, "unknown is not 0"
    manual = (ROOT / "docs/reference/cli.md").read_text()
    assert [name for name in found if f" {name.partition('{')[0]} " not in manual] == []
    configure(folder, "")
    reload(daemon)
    eventually(lambda: listening(daemon) == [])


def test_slow_scrapers_keep_nobody_out(serve, folder):
    daemon = serve("--config", configure(folder, "metrics.listen = 0"))
    port = metrics_port(daemon)
    with contextlib.ExitStack() as stack:
        for _ in range(100):
            slow = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            slow.send(b"GET /met")
        assert scrape(port)["gpud_drained"] == 0
        assert len(psutil.Process(daemon.pid).net_connections("inet")) <= 1 + 32
    assert (fetch(port, "/")[0], fetch(port, method="POST")[0]) == (404, 405)


def test_a_taken_port_does_not_stop_the_daemon(serve, folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        daemon = serve("--config", configure(folder, f"metrics.listen = {taken.getsockname()[1]}"))
        eventually(lambda: "cannot listen for metrics" in log(daemon))
        assert status()["daemon"]["pid"] == daemon.pid


def test_an_idle_daemon_is_small_and_never_wakes(serve, folder):
    daemon = serve("--config", configure(folder, "metrics.listen = 0"))
    metrics_port(daemon)
    process = psutil.Process(daemon.pid)

    def slept():
        before = process.num_ctx_switches()
        time.sleep(1.2)
        return process.num_ctx_switches() == before

    eventually(slept)
    assert process.memory_full_info().uss < 15 * MIB
    assert not (folder / "s.usage").exists()
