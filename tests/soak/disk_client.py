"""A client of the disk's soak. It changes, parks and destroys one kept learner, and some handles.

Before and after each act it writes a JSON line, from which the soak knows what it was told.
"""

import json
import os
import random
import subprocess
import sys
import time

import gpud

MOST_BYTES = 3 << 20
MOST_HANDLES = 2


def payload(key):
    chance = random.Random(key)
    return chance.randbytes(chance.randrange(MOST_BYTES // 3, MOST_BYTES))


def has_payload(state):
    return state["version"], state["payload"] == payload(state["version"])


def advance(state, version):
    state.update(version=version, payload=payload(version))


def first_state():
    return {"version": 0, "payload": payload(0)}


class Client:
    def __init__(self, name, chance, reports):
        self.name, self.chance, self.reports = name, chance, reports
        self.handles = [each.id for each in gpud.status().handles if each.label == name]

    def report(self, event, subject, value=None):
        os.write(self.reports, json.dumps([event, subject, value]).encode() + b"\n")

    def find(self):
        try:
            self.learn = gpud.attach(self.name)
            self.version, is_whole = gpud.apply(self.learn, has_payload)
        except gpud.NoSuchLearner:
            return self.create()
        except gpud.DaemonError as error:
            if error.reason != "set back":
                raise
            return self.find()
        assert is_whole, f"version {self.version} of {self.name} has other bytes"
        self.id = gpud.info(self.learn).id
        self.report("found", self.id, self.version)

    def create(self):
        self.learn = gpud.learner(first_state, name=self.name, keep=True, device="cpu")
        self.id, self.version = gpud.info(self.learn).id, 0
        self.report("found", self.id, 0)

    def train(self):
        self.version += 1
        self.report("changing", self.id, self.version)
        gpud.apply(self.learn, advance, self.version)
        self.report("changed", self.id, self.version)
        try:
            gpud.park(self.learn)
        except gpud.DaemonError as error:
            if error.reason != "storage full":
                raise
            self.report("refused", self.id)
        if gpud.info(self.learn).disk.saved:
            self.report("saved", self.id, self.version)
        time.sleep(self.chance.choice([0, 0, 0.1]))

    def destroy(self):
        self.report("ending", self.id)
        self.learn.destroy()
        self.report("ended", self.id)
        self.create()

    def store(self):
        if len(self.handles) >= MOST_HANDLES:
            self.report("ending", handle := self.handles.pop(0))
            subprocess.run([os.environ["GPUD_BINARY"], "rm", handle], check=True, stdout=2)
            return self.report("ended", handle)
        key = self.chance.getrandbits(32)
        path = os.path.join(os.environ["UPLOADS"], self.name)
        with open(path, "wb") as file:
            file.write(payload(key))
        command = [os.environ["GPUD_BINARY"], "put", "--json", path]
        if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
            assert "cannot keep the upload" in done.stderr, done.stderr
            return self.report("refused", None)
        handle = json.loads(done.stdout)
        self.handles.append(handle["id"])
        if handle["disk"]["saved"]:
            self.report("stored", handle["id"], key)


def main():
    name, seed, reports = sys.argv[1:]
    chance = random.Random(seed)
    client = Client(name, chance, int(reports))
    client.find()
    while True:
        chance.choice([client.train] * 6 + [client.store] * 3 + [client.destroy])()


if __name__ == "__main__":
    import disk_client

    # By name, so that its functions are imported by workers and not sent.
    disk_client.main()
