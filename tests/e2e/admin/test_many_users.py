"""A root daemon with real unprivileged users."""

# ruff: noqa: F401, F811  (fixtures are imported by name)

import importlib
import json
import os
import socket
import subprocess
import tempfile
from types import SimpleNamespace

import gpud
import grpc
import pytest
import users
from administration import configure, needs_root, reload
from fixtures import short_folder
from gpud._wire import channel
from support import cli, finish, status
from training import stubs
from users import ADMINS, STAFF, User

pytestmark = needs_root


@pytest.fixture(scope="module")
def site():
    with short_folder() as folder:
        yield folder, users.install(folder)


@pytest.fixture
def lab(site, gpus, serve, folder, monkeypatch):
    """A daemon that has a secret, a descriptor and a capability to leak, under umask 077."""
    folder.chmod(0o755)
    gpus.folder.chmod(0o777)
    monkeypatch.setattr("support.GPUD", str(site[0] / "gpud-binary"))
    config = configure(folder, f"[access]\nadmin_group = {ADMINS}")
    leaky = ["setpriv", "--inh-caps=+chown", "sh", "-c", 'umask 077; exec "$@" 9</etc/passwd', "-"]
    env = gpus.env | {"SECRET": "root's"}
    daemon = serve("--system", "--config", config, env=env, wrapper=leaky)
    people = {"first": (61001, [STAFF]), "second": (61002, []), "admin": (61003, [ADMINS])}
    people = {name: User(uid, groups, *site, folder) for name, (uid, groups) in people.items()}
    return SimpleNamespace(daemon=daemon, **people)


def holding(user):
    """A client with a learner and a handle, which calls its learner for each line that it reads."""
    client = user.script("""
        learn, data = gpud.learner(Box, name="net"), gpud.share("private")
        learn.run(take_gpu, GIB)
        print(gpud.info(learn).id)
        for _ in sys.stdin:
            try:
                print(learn.run(os.getuid))
            except gpud.Error as error:
                print(type(error).__name__, str(error).splitlines()[0])
        """)
    client.learner = client.stdout.readline().strip()
    assert client.learner, client.stderr.read()
    client.call = lambda: print(file=client.stdin, flush=True) or client.stdout.readline().strip()
    return client


LOOK = """
import json, os
def look(stream="/dev/null"):
    with open(stream, "w"), open("made", "w"):
        mode = os.stat("made").st_mode & 0o777
    os.remove("made")
    status = dict(line.split(":", 1) for line in open("/proc/self/status"))
    fds = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
    return json.dumps({
        "ids": [*os.getresuid(), *os.getresgid()], "groups": os.getgroups(), "mode": mode,
        "keeper": open(f"/proc/{os.getppid()}/status").read().split("Uid:")[1].split()[:3],
        "caps": [int(status[f"Cap{kind}"], 16) for kind in ("Inh", "Prm", "Eff", "Amb")],
        "leaks": [x for x in [*fds, *os.environ] if x in ("/etc/passwd", "SECRET", "GPUD_RUN_AS")],
    })
"""


def test_workers_run_as_their_caller_with_nothing_of_roots(lab):
    for user in (lab.second, lab.first):
        forked = finish(user.script(LOOK + "print(gpud.isolated(look)('/dev/stdout'))"))
        command = user.cli("run", user.python, "-c", LOOK + "print(look())")
        for seen in map(json.loads, (forked, command)):
            assert seen == {
                "ids": [user.uid] * 6,
                "groups": user.groups,
                "mode": 0o600,
                "keeper": [str(user.uid)] * 3,
                "caps": [0] * 4,
                "leaks": [],
            }


def test_the_daemon_opens_nothing_for_a_user_that_the_user_could_not(lab):
    client = lab.second.script(f"""
        from gpud._client import session
        request = {{"command": ["/bin/true"], "cwd": "{lab.first.home}", "device": "cpu"}}
        session.current().ask("create", request=request)
        """)
    assert "cannot enter the working directory" in client.communicate()[1]


def descriptor_request(user, request):
    with user.impersonated(), socket.socket(socket.AF_UNIX) as door:
        door.connect(os.environ["GPUD_SOCKET"])
        door.send(b"F")
        _, (fd,), _, _ = socket.recv_fds(door, 1, 1)
    with socket.socket(fileno=fd) as line:
        channel.send(line, request, [line] * 3 * (request["op"] == "lend_streams"))
        return channel.receive(line)


def test_users_see_all_usage_and_touch_only_their_own(lab, stubs, monkeypatch):
    client, other = holding(lab.first), holding(lab.second)
    now = json.loads(lab.second.cli("status", "--json"))
    assert [(e["uid"], e["used_bytes"]) for e in now["learners"]] == [
        (61001, 1 << 30),
        (61002, 1 << 30),
    ]
    theirs, handle, session = client.learner, now["handles"], now["learners"][0]["session"]
    (handle,) = (each["id"] for each in handle if each["uid"] == lab.first.uid)

    monkeypatch.syspath_prepend(stubs)
    pb, services = map(importlib.import_module, ("gpud_pb2", "gpud_pb2_grpc"))
    named, data = pb.LearnerRequest(learner=theirs), pb.Data(handle=handle)
    private = {
        "ResumeLearner": named,
        "ReadLogs": pb.ReadLogsRequest(learner=theirs),
        "WaitWork": pb.WaitWorkRequest(learner=theirs),
        "CancelWork": named,
        "ReportMemory": pb.MemoryRequest(learner=theirs),
        "Export": pb.ExportRequest(learner=theirs),
        "Train": pb.TrainRequest(learner=other.learner, data=data),
        "Evaluate": pb.EvaluateRequest(learner=other.learner, data=data),
        "Predict": pb.PredictRequest(learner=other.learner, data=data),
        "DownloadHandle": pb.HandleRequest(handle=handle),
        "ConfirmLearner": named,
        "CreateLearner": pb.CreateLearnerRequest(session=session, name="net", command=["true"]),
        "StartLearner": pb.CreateLearnerRequest(session="s-kept-61001", command=["true"]),
    }
    managed = {
        "DestroyLearner": named,
        "ParkLearner": pb.ParkRequest(learner=theirs),
        "ReleaseHandle": pb.ReleaseHandleRequest(handle=handle),
        "CloseSession": pb.CloseSessionRequest(session=session),
        "Drain": pb.DrainRequest(drain=True),
        "Stop": pb.StopRequest(),
    }
    lab.first.cli("put", "/dev/null")
    options = [("grpc.default_authority", "localhost"), ("grpc.use_local_subchannel_pool", 1)]
    for user, calls in [(lab.second, private | managed), (lab.admin, private)]:
        with grpc.insecure_channel(f"unix:{lab.daemon.socket}", options) as line:
            stub = services.GpudStub(line)
            with user.impersonated():
                stub.Hello(pb.HelloRequest())
            calls["UploadHandle"] = iter([pb.UploadRequest(session=session, last=True)])
            for name, request in calls.items():
                with pytest.raises(grpc.RpcError) as caught:
                    next(iter(getattr(stub, name)(request)))
                assert caught.value.code() == grpc.StatusCode.PERMISSION_DENIED, name
    for request in [
        {"op": "connect", "learner": theirs},
        {"op": "open_handle", "handle": handle},
        {"op": "lend_streams", "session": session},
    ]:
        answer, fds = descriptor_request(lab.second, request)
        assert (answer["Err"]["code"], fds) == (7, [])

    assert "belongs to user 61001" in lab.second.cli("destroy", theirs, succeeds=False)
    assert other.learner in lab.second.cli("destroy", "net")
    assert "there are no learners" in lab.second.cli("destroy", "--all")
    assert client.call() == "61001"
    finish(client), finish(other)


def test_what_a_dead_worker_wrote_is_for_its_owner_alone(lab, watch):
    events = watch()
    client = lab.first.script("gpud.isolated(crash)('segfault')")
    assert "about to segfault" in client.communicate()[1]
    end = events.learner("ended")["end"]
    assert (end["signal"], end["stderr_tail"]) == (11, "")


def test_an_admin_parks_and_destroys_with_a_reason_that_the_owner_sees(lab, watch):
    client, events = holding(lab.first), watch()
    assert "freed 1.0 GiB" in lab.admin.cli("park", "net", "--reason", "a deadline")
    for line in events.process.stdout:
        if (event := json.loads(line))["learner"] and event["learner"]["state"] == "parked":
            break
    assert (event["by_uid"], event["reason"]) == (61003, "it was parked by user 61003: a deadline")
    lab.daemon.process.kill()
    lab.daemon.process.wait()
    lab.daemon.start()
    assert client.call() == "61001"
    assert "parked by user 61003: a deadline" in client.stderr.readline()
    refusal = lab.admin.cli("destroy", "net", succeeds=False)
    assert "you have no learner named" in refusal and f"gpud destroy {client.learner}" in refusal
    cli("destroy", client.learner, "--reason", "the GPU is failing")
    assert client.call().endswith("it was destroyed by root: the GPU is failing")
    finish(client)


def test_one_group_can_be_served(lab, folder):
    configure(folder, f"[access]\ngroup = {STAFF}\nadmin_group = {ADMINS}")
    reload(lab.daemon)
    assert f"serves only the group {STAFF}" in lab.second.cli("status", succeeds=False)
    assert descriptor_request(lab.second, {"op": "connect", "learner": "x"})[0]["Err"]["code"] == 7
    assert lab.first.cli("run", "id", "-u") == "61001\n"
    assert "no more learners" in lab.admin.cli("drain")


def test_a_caller_in_a_container_is_refused_unless_the_config_allows_it(lab, folder):
    if subprocess.run(["unshare", "--mount", "--user", "true"]).returncode:
        pytest.skip("cannot make namespaces")
    mounts = ["unshare", "--mount"]
    said = lab.first.cli("run", "true", wrapper=mounts, succeeds=False)
    assert "another mount namespace" in said and "allow_other_namespaces" in said
    command = ["unshare", "--user", "--map-root-user", lab.first.binary, "run", "true"]
    assert (
        "another user namespace" in subprocess.run(command, capture_output=True, text=True).stderr
    )
    configure(folder, "[access]\nallow_other_namespaces = true")
    reload(lab.daemon)
    assert lab.first.cli("run", "id", "-u", wrapper=mounts) == "61001\n"


def test_the_daemon_removes_only_shared_memory_that_the_learners_owner_could(lab):
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as roots:
        client = lab.first.script(f"""
            from multiprocessing import resource_tracker, shared_memory
            learn = gpud.learner(lambda: shared_memory.SharedMemory(create=True, size=8))
            other = {os.path.basename(roots.name)!r}
            gpud.apply(learn, lambda _: resource_tracker.register(other, "shared_memory"))
            listed = f"/dev/shm/gpud-{{gpud.info(learn).id}}"
            paths = f"/dev/shm/{{learn.name}}", f"/dev/shm/{{other}}", listed
            print(len(os.listdir(listed)))
            learn.destroy()
            print(*map(os.path.exists, paths))
            """)
        assert finish(client) == "2\nFalse True False\n"
