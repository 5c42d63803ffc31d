"""What one user of a root daemon can learn of another."""

# ruff: noqa: F401, F811  (fixtures are imported by name)

import importlib
import json
import re

import grpc
from administration import configure, needs_root, reload
from google.protobuf import text_format
from support import eventually, finish
from test_many_users import lab, site
from training import stubs
from users import ADMINS

pytestmark = needs_root

OWNER = """
    import threading

    class SecretClass:
        def __getstate__(self):
            raise ValueError("secret-exception")

    def secret_factory():
        import socket
        unsaved = SecretClass()
        unsaved.part = socket.socket(socket.AF_UNIX)
        return {"secret-key": unsaved}

    stuck = gpud.learner(secret_factory, name="stuck")
    resting = gpud.learner(Box, name="resting")
    data = gpud.share(SecretClass)

    def secret_call(_):
        import time
        print("secret-line", file=sys.stderr)
        time.sleep(600)

    busy = gpud.learner(Box, name="busy", keep=True)
    gpud.submit(secret_call, busy)
    print(gpud.info(stuck).id, data.id)
    input()
    """


def test_only_the_owner_and_admins_read_what_is_private(lab, folder, stubs, monkeypatch):
    first, second, admin = lab.first, lab.second, lab.admin
    monkeypatch.syspath_prepend(stubs)
    pb, services = map(importlib.import_module, ("gpud_pb2", "gpud_pb2_grpc"))
    options = [("grpc.default_authority", "localhost"), ("grpc.use_local_subchannel_pool", 1)]
    stub = services.GpudStub(line := grpc.insecure_channel(f"unix:{lab.daemon.socket}", options))
    with second.impersonated():
        stub.Hello(pb.HelloRequest())
    events = stub.WatchEvents(pb.WatchEventsRequest())
    next(events)

    client = first.script(OWNER)
    stuck, handle = client.stdout.readline().split()
    command = first.start(first.binary, "run", "sh", "-c", "echo; read x", "--token=secret-word")
    command.stdout.readline()
    (first.home / "secret-file").write_text("#!/nowhere")
    (first.home / "secret-file").chmod(0o755)
    first.cli("put", "secret-file")
    first.cli("park", "resting", "--reason", "secret-reason")
    first.cli("run", "./secret-file", succeeds=False)
    configure(folder, f'[access]\nadmin_group = {ADMINS}\n[idle]\ntimeout = "100ms"')
    reload(lab.daemon)
    eventually(lambda: "secret-key" in first.cli("status"))

    def secrets(text):
        return set(re.findall(r"secret[-_]?[a-z]+", text.lower()))

    everything = {f"secret-{each}" for each in ("key", "word", "file", "reason")}
    for user in (first, admin):
        assert secrets(user.cli("status", "--json")) >= everything | {
            "secret_factory",
            "secret_call",
        }
    # A status leaves the line out if the keeper is slow to answer.
    eventually(lambda: "secret-line" in first.cli("status"))
    assert "secret-line" not in admin.cli("status")

    named = pb.LearnerRequest(learner=stuck)
    replies = [
        stub.GetStatus(pb.GetStatusRequest()),
        stub.GetLearner(named),
        next(stub.WatchLearner(named)),
        stub.ListLearners(pb.ListLearnersRequest()),
        stub.GetHandle(pb.HandleRequest(handle=handle)),
        stub.ListHandles(pb.ListHandlesRequest()),
        stub.GetUsage(pb.UsageRequest()),
    ]
    assert (replies[1].name, replies[1].uid, replies[1].label) == ("stuck", first.uid, "")
    assert replies[1].pid and replies[1].not_parked_reason
    assert {each.label for each in [*replies[0].sessions, *replies[0].handles]} == {""}
    told = [second.cli("status"), second.cli("handles")]
    told += [finish(second.script("print(gpud.status())"))]
    told += [second.cli(verb, stuck, succeeds=False) for verb in ("park", "memory", "logs")]
    assert "idle, but not parked: stuck" in told[0]

    command.communicate("\n")
    assert "secret-end" in admin.cli("destroy", stuck, "--reason", "secret-end", "--json")
    replies.append(stub.WaitLearner(named))
    for event in events:
        replies.append(event)
        if event.learner.id == stuck and event.learner.HasField("receipt"):
            break
    assert (event.reason, event.by_uid) == ("destroyed", admin.uid)
    line.close()
    log = (folder / "s.test-log").read_text()
    assert stuck in log
    assert not secrets("\n".join([*map(text_format.MessageToString, replies), *told, log]))
    client.communicate("\n")
