"""The faults. Each is undone, or its victim replaced, before the next one begins."""

import collections
import contextlib
import signal
import time

import psutil
from support import eventually

#: For how long the clients' fork servers may be taken from them again and again.
BURST_SECONDS = 5


class Chaos:
    def __init__(self, site, chance):
        self.site, self.chance = site, chance
        #: When the present burst began, and how many lives had ended by then.
        self._burst = None
        #: The learners whose own worker or keeper was killed.
        self.victims = set()
        self.counts = collections.Counter()

    def strike(self, lives, may_kill_daemon):
        faults = [self.kill_learner] * 6 + [self.stop_learner] * 2 + [self.kill_client] * 2
        faults += [self.stop_client, self.kill_fork_server, self.stop_fork_server]
        faults += [self.stop_daemon, self.kill_holder, self.hang, self.free_late, self.lose_device]
        faults += [self.kill_daemon] * 4 * may_kill_daemon
        fault = self.chance.choice(faults)
        if fault in (self.kill_daemon, self.kill_fork_server) and not self._may_restart(lives):
            return
        # The victim may have gone by itself meanwhile.
        with contextlib.suppress(psutil.NoSuchProcess, IndexError):
            fault()
            self.counts[fault.__name__.replace("_", " ")] += 1

    def _may_restart(self, lives):
        """After a burst, a new learner must live first. Importing torch can outlast many faults."""
        # Each client may end one life that had begun before.
        if self._burst is None or lives > self._burst[1] + len(self.site.clients):
            self._burst = time.monotonic(), lives
        return time.monotonic() < self._burst[0] + BURST_SECONDS

    def _pause(self, longest=0.5):
        # Now and then for longer than the daemon's own patience.
        time.sleep(self.chance.uniform(0, longest if self.chance.random() < 0.9 else 2.5))

    def _stop(self, process):
        process.send_signal(signal.SIGSTOP)
        self._pause()
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGCONT)

    def _part_of_a_learner(self):
        learners = (self.site.status() or {"learners": []})["learners"]
        learner = self.chance.choice([each for each in learners if each["pid"]][-4:])
        worker = psutil.Process(learner["pid"])
        process = self.chance.choice([worker, worker.parent()])
        is_ours = process is not None and psutil.Process() in process.parents()
        if not is_ours or (process is not worker and process.name() != "gpud-keeper"):
            raise psutil.NoSuchProcess(worker.pid)
        return learner["id"], worker, process

    def kill_learner(self):
        learner, worker, process = self._part_of_a_learner()
        self.victims.add(learner)
        process.kill()
        # Without cgroups, a keeper and the daemon must not be lost together.
        eventually(lambda: worker not in self.site.processes())

    def stop_learner(self):
        self._stop(self._part_of_a_learner()[2])

    def kill_client(self):
        slot = self.chance.choice(sorted(self.site.clients))
        if (client := self.site.clients[slot]).poll() is None:
            client.kill()
            client.communicate()
            self.site.start_client(slot)

    def stop_client(self):
        self._stop(self.chance.choice(list(self.site.clients.values())))

    def kill_fork_server(self):
        self.chance.choice(self.site.fork_servers()).kill()

    def stop_fork_server(self):
        self._stop(self.chance.choice(self.site.fork_servers()))

    def kill_daemon(self):
        self.site.daemon.send_signal(self.chance.choice([signal.SIGKILL, signal.SIGTERM]))
        self.site.daemon.wait()
        self._pause(0.2)
        self.site.start_daemon()

    def stop_daemon(self):
        self._stop(self.site.daemon)

    def kill_holder(self):
        (holder := self.chance.choice(self.site.holders())).kill()
        eventually(lambda: [each for each in self.site.holders() if each != holder])
        # The daemon's copy is the only one until the new holder has been sent it.
        time.sleep(0.5)
        eventually(self.site.status)

    def _set(self, name):
        self.site.gpus.set(name)
        self._pause()
        self.site.gpus.clear(name)

    def hang(self):
        self._set("hang")

    def free_late(self):
        self._set("late")

    def lose_device(self):
        self._set(f"lost-{self.chance.randrange(4)}")
