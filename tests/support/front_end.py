"""Drives a real kernel as a front end does."""

import collections
import contextlib
import os
import re

from jupyter_client import KernelManager
from support import PATIENCE, cli, status

_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


class Outcome:
    """A request's reply, and what it has published between busy and idle."""

    def __init__(self, reply, published):
        self.reply, self.published = reply, published
        self.content = reply["content"] if reply else None

    def of(self, kind):
        return [each["content"] for each in self.published if each["msg_type"] == kind]

    @property
    def text(self):
        contents = (each["content"] for each in self.published)
        parts = (c.get("text") or c.get("data", {}).get("text/plain", "") for c in contents)
        return _COLOURS.sub("", "".join(parts)).strip()

    @property
    def error(self):
        assert self.content["status"] == "error", self.content
        return f"{self.content['ename']}: {self.content['evalue']}"


class Kernel:
    def __init__(self, folder, *flags, name="gpud", env=None, **options):
        self.manager = KernelManager(kernel_name=name, **options)
        self.notebook = f"{os.urandom(4).hex()}.ipynb"
        own = {"JPY_SESSION_NAME": f"{folder}/{self.notebook}", "IPYTHONDIR": f"{folder}/ipython"}
        env = os.environ | own | (env or {})
        # ipykernel leaves descriptors 1 and 2 alone under pytest.
        env.pop("PYTEST_CURRENT_TEST", None)
        self.manager.start_kernel(cwd=str(folder), env=env, extra_arguments=list(flags))
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(PATIENCE)
        self._published, self._replies = collections.defaultdict(list), {}
        # The front is ready before its first worker, for which this waits.
        self.ask("is_complete_request", code="")

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel()

    def send(self, kind, content, channel="shell"):
        message = self.client.session.msg(kind, content)
        getattr(self.client, f"{channel}_channel").send(message)
        return message["msg_id"]

    def hear(self, id, is_wanted):
        """The first message that a request has published, or will, that is wanted."""
        while not (found := [each for each in self._published[id] if is_wanted(each)]):
            message = self.client.get_iopub_msg(timeout=PATIENCE)
            self._published[message["parent_header"].get("msg_id")].append(message)
        return found[0]

    def printed(self, id, text):
        return self.hear(id, lambda each: text in each["content"].get("text", ""))

    def outcome(self, id, channel="shell"):
        self.hear(id, lambda each: each["content"].get("execution_state") == "idle")
        while channel and id not in self._replies:
            reply = getattr(self.client, f"get_{channel}_msg")(timeout=PATIENCE)
            self._replies[reply["parent_header"]["msg_id"]] = reply
        outcome = Outcome(self._replies.get(id), self._published.pop(id))
        assert [each["execution_state"] for each in outcome.of("status")] == ["busy", "idle"]
        return outcome

    def ask(self, kind, channel="shell", **content):
        return self.outcome(self.send(kind, content, channel), channel).content

    def run(self, code, **options):
        return self.outcome(self.client.execute(code, **options))

    def __call__(self, code):
        """What a cell shows. It must succeed."""
        outcome = self.run(code)
        trace = _COLOURS.sub("", "\n".join(outcome.content.get("traceback", ())))
        assert outcome.content["status"] == "ok", trace
        return outcome.text

    @property
    def learner(self):
        return next(each for each in status()["learners"] if each["label"] == self.notebook)

    def park(self):
        """As an admin would, with no cell."""
        cli("park", self.learner["id"])
        assert self.learner["state"] == "parked"


@contextlib.contextmanager
def starter(folder):
    """Gives a function that starts a kernel, and ends them all."""
    with contextlib.ExitStack() as stack:
        yield lambda *flags, **options: stack.enter_context(
            contextlib.closing(Kernel(folder, *flags, **options))
        )
