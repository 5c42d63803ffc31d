"""Under a root daemon, a checkpoint is read and written as its user."""

# ruff: noqa: F401, F811  (fixtures are imported by name)

import json

import pytest
from administration import needs_root
from support import finish
from test_many_users import lab, site

pytestmark = [needs_root, pytest.mark.slow]


def test_only_the_owner_saves_a_learner_and_only_where_they_may_write(lab, folder):
    source = """
        learn = gpud.learner(Box, kwargs={"n": 1}, name="net", keep=True, recover=0)
        gpud.checkpoint(learn, "run")
        try:
            learn.run(crash, "segfault")
        except gpud.WorkerDied:
            print(learn.n, gpud.restore("run").n, gpud.info(learn).id)
    """
    *values, id = finish(lab.first.script(source)).split()
    file = lab.first.home / "run"
    assert (values, file.stat().st_uid, file.stat().st_mode & 0o777) == (["1", "1"], 61001, 0o600)
    assert "Permission denied" in lab.first.cli("checkpoint", id, folder / "run", succeeds=False)
    lab.admin.cli("checkpoint", id, "theirs", succeeds=False)
    assert not (lab.admin.home / "theirs").exists()
    lab.first.home.chmod(0o711)
    refusal = lab.second.cli("restore", file, "--python", lab.second.python, succeeds=False)
    assert "Permission denied" in refusal
    assert "about to segfault" not in lab.admin.cli("status", "--json")
    assert json.loads(lab.second.cli("status", "--json"))["learners"][0]["recovery"] is None
