"""The `gpud` command, and the gRPC API as a client with only `proto/` sees it."""

import json
import re
import subprocess
import sys

import gpud
from gpud._version import PROTOCOL
from support import GPUD, ROOT, cli, is_gone, start_script, status
from workloads import MIB, Box, take_host


def test_the_package_and_the_binary_are_one_release():
    assert cli("--version").stdout == f"gpud {gpud.__version__}\n"
    assert status()["daemon"]["protocol"] == PROTOCOL


def test_status_shows_learners_and_handles():
    learn, data = gpud.learner(Box, name="net"), gpud.share(bytes(MIB))
    info = gpud.info(learn)
    row = rf"{info.id} +net +ready +cpu +[\d.]+ [KM]iB +{info.pid}"
    assert re.search(row, cli().stdout)
    assert re.search(row, repr(gpud.status()))
    assert "handles: 1, holding 1.0 MiB of host memory" in cli("status").stdout
    report = status()
    assert [(e["name"], e["pid"], e["state"]) for e in report["learners"]] == [
        ("net", info.pid, "ready")
    ]
    assert report["handles"][0]["id"] == data.id


def test_destroy_takes_a_name_or_an_id_and_refuses_an_ambiguous_name():
    other = start_script(
        "learn = gpud.learner(dict, name='net'); print(gpud.info(learn).id); input()"
    )
    theirs = other.stdout.readline().strip()
    learn = gpud.learner(Box, name="net")
    learn.run(take_host, 100 * MIB)
    mine = gpud.info(learn).id

    refused = cli("destroy", "net", check=False)
    assert (refused.returncode, refused.stdout) == (1, "")
    assert refused.stderr == (
        f'error: 2 learners are named "net": {theirs}, {mine}\n'
        "hint: give one of these ids instead of the name\n"
    )
    assert (
        json.loads(cli("destroy", theirs, "--json").stdout)[0]["receipt"]["outcome"] == "verified"
    )
    assert cli("destroy", "net").stdout == f"net ({mine}): {learn.destroy()}\n"
    assert "no learner has the name or id" in cli("destroy", "net", check=False).stderr
    other.communicate("\n")


def test_destroy_all_must_be_asked_for():
    learners = [gpud.learner(Box) for _ in range(3)]
    pids = [gpud.info(each).pid for each in learners]
    assert cli("destroy", check=False).returncode == 2
    assert cli("destroy", "--all").stdout.count("verified") == 3
    assert all(map(is_gone, pids))
    assert cli("destroy", "--all").stdout == "there are no learners\n"


def test_doctor_proves_the_promise_on_cpu():
    out = cli("doctor").stdout
    assert re.search(r"^probe +freed 1\.0 GiB on cpu in .*, verified$", out, re.MULTILINE)
    topics = {line.split()[0] for line in out.splitlines()}
    assert topics == {"daemon", "driver", "device", "cgroup", "python", "probe", "ok:"}


def test_labels_cannot_steer_the_terminal():
    learn = gpud.learner(type("\x1b[2J", (), {}))
    assert "\\u{1b}[2J" in cli("status").stdout
    assert "\x1b" not in cli("status").stdout + repr(gpud.status())
    learn.destroy()


def test_events_tell_a_learners_life():
    with subprocess.Popen([GPUD, "events"], stdout=subprocess.PIPE, text=True) as events:
        assert events.stdout.readline().endswith(" watching\n")
        gpud.learner(Box, name="net").destroy()
        lines = [events.stdout.readline() for _ in range(6)]
        events.kill()
    assert "session opened" in lines[0]
    states = [line.split()[4].rstrip(":") for line in lines[1:]]
    assert states == ["queued", "starting", "ready", "draining", "ended"]


GRPC_CLIENT = """
import grpc, os
import gpud_pb2 as pb, gpud_pb2_grpc as rpc
options = [("grpc.default_authority", "localhost")]
stub = rpc.GpudStub(grpc.insecure_channel("unix:" + os.environ["GPUD_SOCKET"], options))
print(stub.ListDevices(pb.ListDevicesRequest()).devices[-1].id)
session = stub.OpenSession(pb.OpenSessionRequest(label="plain")).id
create = lambda *command: stub.CreateLearner(
    pb.CreateLearnerRequest(session=session, device="cpu", command=command))
failing = create("/bin/sh", "-c", "echo no >&2; exit 3")
failing = stub.WaitLearner(pb.LearnerRequest(learner=failing.id))
print(failing.end.exit_code, failing.end.stderr_tail.strip())
sleeper = create("/bin/sleep", "600")
listed = stub.ListLearners(pb.ListLearnersRequest(session=session)).learners
handles = stub.ListHandles(pb.ListHandlesRequest()).handles
print([each.id for each in listed] == [sleeper.id], len(handles))
print(pb.Outcome.Name(stub.DestroyLearner(pb.LearnerRequest(learner=sleeper.id)).receipt.outcome))
stub.CloseSession(pb.CloseSessionRequest(session=session))
try:
    create("/bin/true")
except grpc.RpcError as error:
    print(error.code().name)
"""


def test_a_client_generated_from_the_schema_works(tmp_path):
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT}/proto/gpud/v1", "gpud.proto"]
    subprocess.run([*protoc, "--python_out=.", "--grpc_python_out=."], cwd=tmp_path, check=True)
    out = subprocess.check_output([sys.executable, "-c", GRPC_CLIENT], cwd=tmp_path, text=True)
    assert out.splitlines() == ["cpu", "3 no", "True 0", "OUTCOME_VERIFIED", "NOT_FOUND"]
