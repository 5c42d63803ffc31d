"""`python tests/sim COMMAND` runs a command on two simulated GPUs, with a daemon of its own."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from simulator import TorchGpus


def main():
    parser = argparse.ArgumentParser(
        "python tests/sim",
        description=__doc__,
        epilog=Path(__file__).with_name("settings.txt").read_text(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="NAME[=VALUE]",
        help="one of the settings below, such as count=4",
    )
    parser.add_argument("command")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    asked = parser.parse_args()
    # Ctrl-C is for the command, after which there is still a daemon to stop.
    signal.signal(signal.SIGINT, lambda *_: None)

    with tempfile.TemporaryDirectory(prefix="gpud-sim-") as folder:
        gpus = TorchGpus(Path(folder, "gpus"))
        for setting in asked.set:
            gpus.set(*setting.split("=", 1))
        # A daemon that is running already does not see the simulator.
        env = os.environ | gpus.env | {"GPUD_SOCKET": f"{folder}/s", "XDG_STATE_HOME": folder}
        env.pop("CUDA_VISIBLE_DEVICES", None)
        print("The GPUs of this run are simulated.", file=sys.stderr, flush=True)
        try:
            code = subprocess.call([asked.command, *asked.arguments], env=env)
        except OSError as error:
            parser.error(f"cannot run {asked.command}: {error.strerror}")
        query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
        if used := subprocess.run(query, env=env, capture_output=True, text=True).stdout.split():
            print(f"MiB in use on each simulated GPU: {', '.join(used)}", file=sys.stderr)
        if os.path.exists(env["GPUD_SOCKET"]):
            subprocess.run(
                [sys.executable, "-m", "gpud", "stop", "--force"], env=env, capture_output=True
            )
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    sys.exit(main())
