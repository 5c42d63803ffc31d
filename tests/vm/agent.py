"""Runs in the guest, and runs the shell commands that come over its second serial port."""

import json
import os
import subprocess
import tempfile
import tty

port = os.open("/dev/ttyS1", os.O_RDWR | os.O_NOCTTY)
tty.setraw(port)
with open(port, closefd=False) as requests, open(port, "w", buffering=1) as replies:
    print('"ready"', file=replies)
    for line in requests:
        # A file, since a process that stays behind would keep a pipe open.
        with tempfile.TemporaryFile("w+", dir="/run", errors="replace") as output:
            command = ["bash", "-ec", json.loads(line)]
            code = subprocess.call(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
            output.seek(0)
            print(json.dumps([code, output.read()]), file=replies)
