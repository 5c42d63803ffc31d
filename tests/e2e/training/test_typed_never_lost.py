"""A typed learner survives a failed replacement, and the end of its session's lease."""

# ruff: noqa: F401, F811  (fixtures are imported by name)

from pathlib import Path

from support import cli, status
from training import api, daemon, digits, losses, module_daemon, report, stubs


def test_a_failed_replace_leaves_the_trained_learner(digits):
    def weights():
        cli("export", "net", "-o", "weights")
        return Path("weights").read_bytes()

    old = report("create", "net", "--model", "model.py")["id"]
    losses("net", "--data", "train.npz", "--steps", 2)
    trained = weights()
    assert (
        "biuld"
        in cli("create", "net", "--model", "model.py:biuld", "--replace", check=False).stderr
    )
    assert ([each["id"] for each in status()["learners"]], weights()) == ([old], trained)
    new = report("create", "net", "--model", "model.py", "--replace")["id"]
    assert [each["id"] for each in status()["learners"]] == [new]


def test_a_name_that_grpc_gives_again_passes_only_to_a_model_that_builds(api, digits):
    def create(entry):
        model = api.pb.Model(source=api.put("model.py"), entry=entry)
        request = api.pb.CreateLearnerRequest(session=api.session, name="net", model=model)
        return api.stub.CreateLearner(request).id

    old = create("build")
    with api.fails("INVALID_ARGUMENT", "biuld"):
        create("biuld")
    assert api.stub.GetLearner(api.pb.LearnerRequest(learner="net")).id == old
    assert api.stub.Export(api.pb.ExportRequest(learner="net")).nbytes > 0


def test_a_lease_that_runs_out_parks_the_sessions_learners(api, digits, watch):
    events, source = watch(), api.put("model.py")
    opening = api.pb.OpenSessionRequest(tie="TIE_DETACHED", lease_seconds=1)
    session = api.stub.OpenSession(opening).id
    handle = api.put("train.npz", session)
    request = api.pb.CreateLearnerRequest(session=session, model={"source": source})
    learner = api.stub.CreateLearner(request).id
    list(api.train(learner, api.put("train.npz"), steps=2))
    assert "lease" in events.learner("parked", id=learner)["parking"]["message"]
    assert handle not in [each["id"] for each in status()["handles"]]
    with api.fails("FAILED_PRECONDITION", "stopping would destroy"):
        api.stub.Stop(api.pb.StopRequest())
    assert [each.step for each in api.train(learner, api.put("train.npz"), steps=1)] == [3]
    cli("destroy", learner)
    events.wait("session ended", id=session)
