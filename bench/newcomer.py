"""Run as a script: prints the seconds that something takes in a new interpreter, then idles."""

import importlib
import sys
import time

if __name__ == "__main__":
    what, *arguments = sys.argv[1:]
    if what == "ray":
        from pathlib import Path

        import sandbox

        start = time.perf_counter()
        sandbox.start_ray(Path(arguments[0]))
    elif what == "torch":
        start = time.perf_counter()
        importlib.import_module("torch")
    elif what == "learner":
        pause, *order = arguments
        globals().update({name: importlib.import_module(name) for name in order})
        import gpud
        import subjects

        time.sleep(float(pause))
        start = time.perf_counter()
        learn = gpud.learner(subjects.Small, device="cpu")
        learn.empty()
    else:
        start = time.perf_counter()
        import gpud

        gpud.status()
    print(time.perf_counter() - start, flush=True)
    # The parent looks at our descendants until it closes this.
    sys.stdin.read()
