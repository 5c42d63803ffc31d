"""nvidia-cuda-mps-control, for a server whose clients are all that hold simulated memory.

Its pipe directory is the machine's folder, where the setting "control" is the server's pid. Each
termination adds a line to "terminated", with whether the client still lived.
"""

import os
import signal
from pathlib import Path

machine = Path(os.environ["CUDA_MPS_PIPE_DIRECTORY"])
server = (machine / "control").read_text()

match input().split():
    case ["get_server_list"]:
        print(server)
    case ["get_client_list", asked] if asked == server:
        print(*{each.name.split("-")[2] for each in machine.glob("alloc-*")}, sep="\n")
    case ["terminate_client", asked, client] if asked == server:
        if (machine / "mps_hang").exists():
            signal.pause()
        with (machine / "terminated").open("a") as log:
            print(client, "alive" if os.path.exists(f"/proc/{client}/exe") else "dead", file=log)
        print(0)
    case _:
        print("Invalid command")
