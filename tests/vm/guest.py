"""A virtual machine with a real systemd, no network device, and the users alice and bob."""

import contextlib
import json
import shlex
import socket
import subprocess
import textwrap
import time

#: Emulation is slow, and slower on a busy host.
PATIENCE = 300
SERVICE = "gpud-supervisor.service"


class Guest:
    def __init__(self, folder, debian, payload):
        self.folder, self.kernel, self.qemu = folder, debian / "kernel", None
        for source in (debian / "disk", payload):
            subprocess.run(["cp", "--sparse=always", "--reflink=auto", source, folder], check=True)

    def boot(self, options=""):
        options += " root=/dev/nvme0n1 rw console=ttyS0 quiet panic=-1"
        # QEMU translates a program again for each address at which it is loaded.
        options += " norandmaps mitigations=off init_on_alloc=0"
        command = ["setpriv", "--pdeathsig", "KILL", "qemu-system-x86_64", "-accel", "tcg"]
        command += ["-nodefaults", "-nic", "none", "-display", "none", "-no-reboot", "-m", "1024"]
        command += ["-kernel", self.kernel, "-append", options, "-device", "nvme,serial=gpud"]
        for name in ("disk", "payload"):
            # The host keeps what the guest has written, and a power cut loses the guest's cache.
            drive = f"file={self.folder / name},id={name},format=raw,if=none,cache=unsafe"
            command += ["-drive", drive, "-device", f"nvme-ns,drive={name}"]
        ours, theirs = socket.socketpair()
        command += ["-serial", f"file:{self.folder / 'console'}", "-serial", "chardev:agent"]
        command += ["-chardev", f"socket,id=agent,fd={theirs.fileno()}"]
        with ours, theirs:
            self.qemu = subprocess.Popen(command, pass_fds=[theirs.fileno()])
            ours.settimeout(PATIENCE)
            self.port = ours.makefile("rw")
        assert self.hear() == "ready"

    def hear(self):
        line = self.port.readline()
        assert line, (self.folder / "console").read_text()
        return json.loads(line)

    def tell(self, script):
        print(json.dumps(textwrap.dedent(script)), file=self.port, flush=True)

    def cut_power(self):
        if self.qemu is not None:
            self.qemu.kill()
            self.qemu.wait()
            self.port.close()
            self.qemu = None

    def shut_down(self):
        self.tell("systemctl reboot")
        self.qemu.wait(PATIENCE)
        self.cut_power()

    def root(self, script, succeeds=True):
        self.tell(script)
        code, output = self.hear()
        assert (code == 0) == succeeds, output
        return output.strip()

    def until(self, script):
        deadline = time.monotonic() + PATIENCE
        while not self.root(f"if {script}; then echo met; fi").endswith("met"):
            assert time.monotonic() < deadline, script
            time.sleep(0.5)

    def user(self, name, script, release="new", **options):
        """Logs in through PAM and logind, runs the script, and logs out."""
        return self.root(login(name, script, release), **options)

    def python(self, name, source, before="", **options):
        """`before` is a shell's words before the interpreter, such as `nice`."""
        code = f"import gpud\nfrom guest_work import *\n{textwrap.dedent(source)}"
        return self.user(name, f"{before} python3 -c {shlex.quote(code)}", **options)

    def ask(self, name, source, **options):
        """The value that the source gives to `answer`."""
        return json.loads(self.python(name, source, **options).splitlines()[-1])

    def status(self):
        return json.loads(self.root("/opt/new/bin/gpud status --json"))

    @contextlib.contextmanager
    def logged_in(self, name):
        """Keeps one more login open."""
        wait = login(name, "echo $$ > /tmp/$USER.login; exec sleep infinity")
        self.root(f"rm -f /tmp/{name}.login; {wait} > /dev/null 2>&1 &")
        self.until(f"test -s /tmp/{name}.login")
        yield
        self.root(f"kill $(cat /tmp/{name}.login)")

    def configure_logind(self, kills):
        settings = f"[Login] KillUserProcesses={kills} UserStopDelaySec=0"
        self.root(f"printf '%s\\n' {settings} > /etc/systemd/logind.conf")
        self.root("systemctl restart systemd-logind")

    def wait_for_last_logout(self, name):
        """Until logind has stopped the user's systemd, and has removed the runtime directory."""
        self.until(f"! loginctl show-user {name} && test ! -e /run/user/$(id -u {name})")

    def journal(self):
        return self.root(
            "journalctl --output=short-monotonic --lines=80 _TRANSPORT={journal,stdout}"
        )


def login(name, script, release="new"):
    prelude = f"""set -e
        export PATH=/opt/{release}/bin:$PATH PYTHONPATH=/opt/{release}/site
        export GPUD_BINARY=/opt/{release}/bin/gpud
    """
    return f"runuser --login {name} --command {shlex.quote(prelude + textwrap.dedent(script))}"
