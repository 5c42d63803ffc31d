"""What the tests run in the guest, where there is no torch."""

import contextlib
import json
import os
import resource
import time
from pathlib import Path


def answer(value):
    print(json.dumps(value))


def rules():
    """What applies to this process."""
    return {
        "uid": os.getuid(),
        "nice": os.nice(0),
        "files": resource.getrlimit(resource.RLIMIT_NOFILE),
        "locked": resource.getrlimit(resource.RLIMIT_MEMLOCK),
        "cgroups": Path("/proc/self/cgroup").read_text(),
    }


class Counter:
    def __init__(self, count=0):
        self.count, self.held = count, []

    def add(self, more=1):
        self.count += more
        return self.count

    def hold(self, mib):
        self.held.append(b"x" * (mib << 20))

    def rules(self):
        return rules()

    def spin(self, mark):
        """A call that outlasts its client, as one in compiled code does."""
        Path(mark).touch()
        while True:
            with contextlib.suppress(BaseException):
                time.sleep(1000)

    def wait_for(self, fifo):
        return Path(fifo).read_text()
