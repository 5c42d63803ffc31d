"""`python -m gpud` runs the bundled command, whether or not it is on PATH."""

import os
import sys

from gpud._client.binary import find_binary

if __name__ == "__main__":
    os.execv(find_binary(), ["gpud", *sys.argv[1:]])
