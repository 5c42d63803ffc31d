"""Checks of the CUDA paths: on real GPUs where there are some, and on simulated ones elsewhere.

On real GPUs, which must be idle, they need only the wheel, torch, cloudpickle and pytest. The
driver is read through nvidia-smi, which shares no code with gpud.
"""

import functools
import gc
import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest
from gpud._client import session

HERE = Path(__file__).resolve().parent
SIMULATOR = pytest.StashKey()
#: Only a failing test waits this long.
PATIENCE = 240
EXCUSE = "the simulator cannot"


def query(field, *options):
    command = ["nvidia-smi", f"--query-gpu={field}", *options, "--format=csv,noheader,nounits"]
    output = subprocess.check_output(command, text=True, stderr=subprocess.STDOUT, timeout=60)
    return output.strip().splitlines()


def visible_uuids():
    uuids, variable = query("uuid"), os.environ.get("CUDA_VISIBLE_DEVICES")
    if variable is None:
        return uuids
    names = [name.strip() for name in variable.split(",")]
    return [
        uuid
        for name in filter(None, names)
        for index, uuid in enumerate(uuids)
        if name == str(index) or uuid.startswith(name)
    ]


@functools.cache
def real_gpus():
    try:
        return [] if "CUDA_SIM" in os.environ else visible_uuids()
    except (OSError, subprocess.SubprocessError):
        return []


def simulates(config):
    """The simulator takes over this process's torch, so it shares a run with no other folder."""
    paths = (config.invocation_params.dir / each.partition("::")[0] for each in config.args)
    return not real_gpus() and all(path.resolve().is_relative_to(HERE) for path in paths)


def pytest_configure(config):
    # Under xdist each process that runs tests has a machine of its own.
    if not simulates(config) or config.getoption("dist", "no") != "no":
        return
    sys.path.append(str(HERE.parent / "sim"))
    from simulator import TorchGpus

    folder = tempfile.TemporaryDirectory(prefix="gpud-sim-")
    config.add_cleanup(folder.cleanup)
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    # Tests compare results bit for bit, and the rounding of CPU kernels can depend on threads.
    os.environ["OMP_NUM_THREADS"] = "1"
    try:
        config.stash[SIMULATOR] = TorchGpus(Path(folder.name, "gpus"))
        config.stash[SIMULATOR].enter()
    except (OSError, RuntimeError) as error:
        raise pytest.UsageError(f"there is no GPU, and none can be simulated: {error}") from None


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Tests that share a real GPU would see each other's memory."""
    return 0 if real_gpus() else 2


def pytest_terminal_summary(terminalreporter, config):
    if real_gpus():
        names = [query("name", f"--id={uuid}")[0] for uuid in real_gpus()]
        terminalreporter.write_line(f"tests/gpu used real GPUs: {', '.join(names)}", bold=True)
    elif simulates(config):
        terminalreporter.write_line("tests/gpu used simulated GPUs, and no real one", bold=True)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """CI has only simulated GPUs, so a test that skips on them has never run."""
    report = yield
    is_skip = report.skipped and not hasattr(report, "wasxfail")
    if is_skip and SIMULATOR in item.config.stash and EXCUSE not in (reason := report.longrepr[2]):
        report.outcome = "failed"
        report.longrepr = f'{reason}\nHere a test may skip only for what "{EXCUSE}" do.'
    return report


@pytest.fixture(scope="session")
def is_simulated(pytestconfig):
    return SIMULATOR in pytestconfig.stash


@pytest.fixture(scope="session")
def all_gpus(is_simulated):
    """The UUIDs of the GPUs that tests may use."""
    if not real_gpus() and not is_simulated:
        pytest.skip("no GPU; `pytest tests/gpu` by itself runs these on simulated ones")
    return real_gpus() or visible_uuids()


@pytest.fixture(scope="session")
def gpu(all_gpus):
    """The UUID of the one GPU that the test's own process sees."""
    return all_gpus[0]


@pytest.fixture
def two_gpus(all_gpus, own_session, monkeypatch):
    """The UUIDs of two GPUs, which the test's own process sees as cuda:0 and cuda:1."""
    if len(all_gpus) < 2:
        pytest.skip("this machine has one GPU")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(all_gpus[:2]))
    return all_gpus[:2]


@pytest.fixture(scope="session")
def socket(all_gpus):
    """That of the one daemon, which its first client starts."""
    with tempfile.TemporaryDirectory(prefix="gpud-") as folder:
        yield f"{folder}/s"
        if os.path.exists(f"{folder}/s"):
            command = [sys.executable, "-m", "gpud", "stop", "--force", "--socket", f"{folder}/s"]
            subprocess.run(command, check=True, capture_output=True)


@pytest.fixture(autouse=True)
def own_session(socket, gpu, monkeypatch):
    monkeypatch.setenv("GPUD_SOCKET", socket)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpu)
    monkeypatch.setattr(session, "_current", session.Session())
    yield
    gc.collect()
    # This waits for the memory, which the next test's figures must not include.
    if os.path.exists(socket):
        subprocess.run([sys.executable, "-m", "gpud", "destroy", "--all"], capture_output=True)
    session.current().close()


@pytest.fixture
def used_mib(all_gpus):
    return lambda index=0: int(query("memory.used", f"--id={all_gpus[index]}")[0])


@pytest.fixture
def client(all_gpus, tmp_path):
    """Runs source as `__main__` of a new interpreter that sees every GPU. Returns its output."""

    def run(source):
        (tmp_path / "script.py").write_text(textwrap.dedent(source))
        env = os.environ | {"CUDA_VISIBLE_DEVICES": ",".join(all_gpus)}
        # Most programs run without the variable.
        if len(all_gpus) == len(query("uuid")):
            del env["CUDA_VISIBLE_DEVICES"]
        command, options = [sys.executable, "script.py"], {"cwd": tmp_path, "timeout": PATIENCE}
        done = subprocess.run(command, env=env, capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    return run


@pytest.fixture
def simulator(is_simulated, pytestconfig):
    """The simulated GPUs, with `set(name, value)` and `clear(name)`. Both last for one test."""
    if not is_simulated:
        pytest.skip("changes the machine, which only a simulated one allows")
    with pytestconfig.stash[SIMULATOR].restoring_settings() as gpus:
        yield gpus
