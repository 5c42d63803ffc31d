"""The config file: checking it, finding it, trusting it and reloading it."""

import os
import subprocess
from pathlib import Path

import gpud
import pytest
from administration import NOBODY, as_nobody, configure, log, needs_root, reload
from support import GPUD, PATIENCE, cli, status
from workloads import Box


def settings(path):
    return dict(
        line.split(None, 1) for line in cli("config", "check", path).stdout.split("\n")[3:-1]
    )


def test_a_file_from_windows_is_read_as_people_type_it(folder):
    text = """\ufeff[access]
        group = "root"
        admin_group = 60001
        [idle]
        timeout = "1h30m"
        [admission]
        default_memory = "7.5 gb"
        [quota]
        device_memory = "50%"
        learners = 4
        [quota.users.root]
        learners = "unlimited"
        [metrics]
        listen = 9847
    """
    assert settings(configure(folder, text.replace("\n", "\r\n"))).items() >= {
        ("access.group", "root"),
        ("access.admin_group", "60001"),
        ("idle.timeout", "1h 30m"),
        ("admission.default_memory", "7.5 GiB"),
        ("quota.learners", "4"),
        ("quota.users.root.learners", "unlimited"),
        ("quota.users.root.device_memory", "50%"),
        ("metrics.listen", "127.0.0.1:9847"),
    }


MISTAKES = [
    ("[idle]\ntimout = '1h'", "2: idle.timout: unknown key", "did you mean timeout?"),
    ("idle_timeout = '1h'", "1: idle_timeout: unknown key", "timeout, under [idle]?"),
    ("[idle]\nlearners = 2", "2: idle.learners: unknown key", "learners, under [quota]?"),
    ("[idle]\nxyz = 2", "2: idle.xyz: unknown key", "the keys of [idle] are timeout,"),
    ("\n[quotas]", "2: quotas: unknown section", "did you mean [quota]?"),
    ("[quota.user.root]", "1: quota.user: unknown section", "[quota.users.NAME]?"),
    ("[quota.bob]", "1: quota.bob: unknown section", "[quota.users.bob]?"),
    ("[quota.users.a.b]", "1: quota.users.a: a dot", '[quota.users."a.b"]'),
    ("[quota.users.no-such]", '1: quota.users.no-such: there is no user "no-such"', "number"),
    ("[quota.users.0]\n[quota.users.root]", "2: quota.users.root: this is the same user", "keep"),
    ("[quota]\ndevice_memory = 8", '2: quota.device_memory: "8" is not a size: it has no', "8GiB"),
    ("[quota]\ndevice_memory = 8G", "2: ", '"30m"'),
    ("[quota]\nlearners = -1", '2: quota.learners: "-1" is not a count', "unlimited"),
    ("[quota]\nlearners = 1\nlearners = 2", "3: duplicate key", "once"),
    ("[idle]\ntimeout = '30M'", '2: idle.timeout: "30M" is not a duration: M could', "never"),
    ("[idle]\ntimeout = 0", "2: idle.timeout: 0 could mean at once or never", "never"),
    ("[idle]\npark_with_loss = 'no'", "2: idle.park_with_loss: expected true or false", "quotes"),
    ("[metrics]\nlisten = ':9847'", "2: metrics.listen: ", "loopback"),
    ("[usage]\ndirectory = '~/usage'", "2: usage.directory: ", "not expanded"),
    ("metrics = true", "1: metrics: expected a section", "[metrics]"),
]


def test_a_mistake_is_named_with_its_line(folder):
    for text, message, hint in MISTAKES:
        path = configure(folder, text)
        done = cli("config", "check", path, check=False)
        first, second = done.stderr.splitlines()
        assert (done.returncode, done.stdout) == (1, "")
        assert first.startswith(f"error: {path}, line {message}")
        assert hint in second


def test_what_is_no_config_is_refused(folder, fifo):
    (folder / "wide").write_text("[idle]", encoding="utf-16")
    reasons = {folder / "no": "No such", folder: "regular", fifo: "regular", GPUD: "1 MiB"}
    for path, reason in (reasons | {folder / "wide": "save the file as UTF-8"}).items():
        assert reason in cli("config", "check", path, check=False).stderr


def test_sighup_reloads_and_a_bad_file_changes_nothing(serve, folder):
    config = configure(folder, "")
    daemon = serve("--config", config)
    learn = gpud.learner(Box)
    configure(folder, "[usage]\nenabled = false\n[daemon]\ncgroups = false")
    assert reload(daemon) == "reloaded the config\n"
    assert "take effect at the next start" in log(daemon)
    configure(folder, "[usage]\nenabled = true\n[idle]\ntimeout = 'soon'")
    assert reload(daemon).startswith(f"keeping the old config: {config}, line 4: idle.timeout: ")
    config.unlink()
    assert "No such file" in reload(daemon)
    assert "keeps no usage history" in cli("usage", check=False).stderr
    assert (learn.echo(1), status()["daemon"]["pid"]) == (1, daemon.pid)


def test_a_daemon_on_demand_reads_the_users_config(on_demand, folder, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(folder))
    on_demand.parent.mkdir(0o700)
    configure(on_demand.parent, "[daemon]\ncgroup = false")
    with pytest.raises(gpud.DaemonError, match=r"config\.toml, line 2: daemon\.cgroup: "):
        gpud.status()
    configure(on_demand.parent, "[daemon]\ncgroups = false")
    assert status()["daemon"]["no_cgroup_reason"] == "they are turned off"


def test_flags_outrank_the_file_and_are_read_alike(serve, folder):
    config = configure(folder, "[daemon]\nidle_exit = '1ms'")
    assert cli("serve", "--socket", folder / "s", "--config", config).returncode == 0
    daemon = serve("--config", config, "--idle-exit", "never")
    assert status()["daemon"]["pid"] == daemon.pid
    refusal = cli("serve", "--socket", folder / "s", "--reclaim-timeout", "30", check=False)
    assert "could be seconds or minutes" in refusal.stderr


@needs_root
def test_root_refuses_a_config_that_a_user_can_change(serve, folder):
    inner = folder / "inner"
    inner.mkdir(0o755)
    config, link = configure(inner, ""), folder / "link.toml"
    link.symlink_to(config)
    daemon = serve("--config", link)
    for path, mode, owner in [(config, 0o664, 0), (config, 0o644, NOBODY), (inner, 0o777, 0)]:
        path.chmod(mode)
        os.chown(path, owner, 0)
        assert f"will not use {link} as its config: {path} " in reload(daemon)
        refusal = cli("serve", "--socket", folder / "other", "--config", link, check=False)
        assert "will not use" in refusal.stderr
        path.chmod(0o755)
        os.chown(path, 0, 0)
    (folder / "open").mkdir()
    (folder / "open").chmod(0o1777)
    configure(inner, f"[usage]\ndirectory = '{folder}/open/usage'")
    assert "as its usage history" in reload(daemon)
    configure(inner, "")
    assert reload(daemon) == "reloaded the config\n"


@needs_root
def test_the_system_daemon_has_its_own_places(folder):
    assert "only root" in as_nobody("serve", "--system", "--socket", folder / "s").stderr
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("cannot make a mount namespace")
    script = """
        for each in /run /etc /var/lib; do mount -t tmpfs -o mode=755 none $each || exit; done
        mkdir /etc/gpud-supervisor
        echo 'daemon.cgroups = false' > /etc/gpud-supervisor/config.toml
        exec "$0" serve --system
    """
    command = ["unshare", "--mount", "sh", "-c", script, GPUD]
    daemon = subprocess.Popen(command, env={"PATH": os.environ["PATH"]}, umask=0o077, stderr=-1)
    try:
        assert b"serving" in daemon.stderr.readline()
        run = Path(f"/proc/{daemon.pid}/root/run/gpud-supervisor")
        modes = {each.name: each.stat().st_mode & 0o777 for each in (run, *run.iterdir())}
        private = {"gpud.sock.lock": 0o600, "gpud.sock.hold": 0o600}
        assert modes == {"gpud-supervisor": 0o755, "gpud.sock": 0o666} | private
        ask = ["nsenter", "--mount", "--target", str(daemon.pid), GPUD, "status", "--json"]
        report = subprocess.check_output(ask, env={"PATH": os.environ["PATH"]}, text=True)
        assert '"system": true' in report
        assert "they are turned off" in report
    finally:
        daemon.terminate()
        daemon.communicate(timeout=PATIENCE)
