"""One of the soak's clients: random lives of learners, each checked against a twin kept here.

It writes one JSON line for each life, and exits with an error at the first wrong result.
"""

import faulthandler
import itertools
import json
import os
import random
import select
import signal
import sys
import time

import gpud
from workloads import MIB, fork_child, take_gpu

#: No fault lasts a tenth of this, so an operation that takes longer has hung.
HUNG_SECONDS = 150


class Trainer:
    """Fits a line. A step that is lost, or taken twice, changes every later loss."""

    def __init__(self, with_torch):
        self.weight, self.steps = 0.0, 0
        if with_torch:
            import torch

            self.weight = torch.zeros((), dtype=torch.float64, requires_grad=True)
            self.optimizer = torch.optim.SGD([self.weight], lr=0.01, momentum=0.5)

    def step(self, token, data):
        loss = sum((self.weight * x - y) ** 2 for x, y in data)
        self.steps += 1
        if isinstance(loss, float):
            self.weight -= 0.01 * sum(2 * x * (self.weight * x - y) for x, y in data)
            return token, self.steps, loss
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return token, self.steps, loss.item()

    def take(self, with_child):
        if os.environ["CUDA_VISIBLE_DEVICES"]:
            take_gpu(64 * MIB)
        if with_child:
            fork_child(os.setsid)

    def sleep(self):
        time.sleep(HUNG_SECONDS * 2)


class Life:
    def __init__(self, chance, with_torch):
        self.chance, self.with_torch = chance, with_torch
        self.report = {"id": None, "ended": None, "retries": 0, "parkings": 0, "calls": 0}

    def insist(self, operation, *args, **kwargs):
        """Repeats what was refused because the daemon or a device was away just then."""
        faulthandler.dump_traceback_later(HUNG_SECONDS, exit=True)
        while True:
            try:
                return operation(*args, **kwargs)
            except (gpud.DaemonError, gpud.InvalidRequest) as error:
                self.report["retries"] += 1
                self.report["refusal"] = str(error)
                time.sleep(0.1)

    def create(self):
        terms = {"device": self.chance.choice(["cpu", "cuda", "cuda", "cuda"])}
        if terms["device"] == "cuda":
            terms["gpus"] = self.chance.choice([1, 1, 1, 2])
            terms["memory"] = self.chance.choice([None, "1G", "2G", "4G"])
            terms["exclusive"] = self.chance.random() < 0.01
        name = self.chance.choice([None, "net"])
        try:
            return gpud.learner(Trainer, self.with_torch, name=name, queue_timeout=20, **terms)
        except (gpud.WorkerDied, gpud.LearnerDestroyed) as error:
            # Its id is not known here, so whether it was a fault's victim cannot be checked.
            raise gpud.DaemonError(f"ended at birth: {error}") from None

    def interrupt(self):
        signal.setitimer(signal.ITIMER_REAL, self.chance.uniform(0.005, 0.05))
        try:
            self.learn.sleep()
        except KeyboardInterrupt:
            return
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
        raise AssertionError("the call was not interrupted")

    def train(self, twin, data, handle):
        token = self.chance.getrandbits(64)
        reply, expected = (
            self.insist(lambda: self.learn.step(token, handle)),
            twin.step(token, data),
        )
        assert reply == expected, f"{self.report}: {reply} is not {expected}"
        self.report["calls"] += 1

    def run(self):
        chance, twin = self.chance, Trainer(self.with_torch)
        data = [(chance.random(), chance.random()) for _ in range(4)]
        handle = self.insist(gpud.share, data) if chance.random() < 0.3 else data
        self.learn = learn = self.insist(self.create)
        self.report["id"] = learn._gpud_state.learner.id
        try:
            has_child = chance.random() < 0.1
            self.insist(gpud.apply, learn, Trainer.take, has_child)
            for _ in range(chance.randrange(1, 5)):
                self.train(twin, data, handle)
                if (draw := chance.random()) < 0.08:
                    self.insist(gpud.park, learn, with_loss=has_child)
                elif draw < 0.12:
                    self.insist(self.interrupt)
                elif draw < 0.122:
                    time.sleep(2.5)
            self.train(twin, data, handle)
        except (gpud.WorkerDied, gpud.LearnerDestroyed) as error:
            self.report["ended"] = str(error)
        self.report["parkings"] = learn._gpud_state.learner.facts["parkings"]
        # The rest are dropped, which must destroy them just the same.
        if chance.random() < 0.8:
            self.report["outcome"] = self.insist(learn.destroy).outcome
        del self.learn
        return self.report


def main():
    seed, with_torch, reports = sys.argv[1], sys.argv[2] == "torch", int(sys.argv[3])
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    if with_torch:
        import torch  # noqa: F401  (so that workers have it from their fork server)
    for number in itertools.count():
        if select.select([sys.stdin], [], [], 0)[0]:
            return
        report = Life(random.Random(f"{seed}/{number}"), with_torch).run()
        os.write(reports, json.dumps(report).encode() + b"\n")


if __name__ == "__main__":
    import soak_client

    # By name, so that its classes are imported by workers and not sent.
    soak_client.main()
