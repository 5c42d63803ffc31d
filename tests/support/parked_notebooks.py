"""Runs a notebook on a plain kernel, and on the gpud kernel with a parking after every cell.

Text, tables, widgets and pictures must be the same, except for times, addresses, temporary paths,
and the repeats of two notices that libraries give once in a process.
"""

import hashlib
import json
import os
import re
import subprocess

import nbformat
from notebooks import NotebookClient
from support import GPUD, ROOT, status

TUTORIALS = ROOT / "tests/notebooks/tutorials"
#: The cells after which the kernel keeps its process, and why. Every other must replace it.
_REFUSED = {"torch_autograd": {2: "lose the autograd graph of `z`, the autograd graph of `loss`\n"}}
#: A large notebook is slow to park on a busy machine.
_PATIENCE = 600
_CELL = re.compile(r"^# %%(?: tags=(.*))?\n", re.MULTILINE)
_CALL_OF_GPUD = re.compile(r"\b(gpud\.\w+|learn\.destroy)\(.*\)$", re.MULTILINE)
_RECEIPT = re.compile("its snapshot holds|The notebook keeps its process")
#: What differs between two runs on a plain kernel.
_NOISE = [
    (r"\x1b\[[0-9;?]*[a-zA-Z]", ""),
    (r"[^\n]*\r(?!\n)", ""),
    (r"0x[0-9a-f]{6,}", "ADDRESS"),
    (r"/tmp/tmp\w+|ipykernel_\d+", "TEMPORARY"),
    (r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d+", "DATE"),
    (r"(CPU times|Wall time):.*", r"\1"),
    (r"\b\d+(:\d\d)+\b", "TIME"),
    (r"\s*[\d.]+ ?(it/s|s/it)\s*", " RATE"),
]
#: Libraries say these once in a process, and so in each worker. Only the repeats are excused.
_SAID_ONCE = re.compile(
    r"(?m)^.*(will be suppressed for the rest of this program.*\n|that has Tensor Cores).*\n"
)


def read(path):
    """Also reads a script in jupytext's percent format, where a magic is a comment."""
    if path.suffix == ".ipynb":
        return nbformat.read(path, as_version=4)
    book, parts = nbformat.v4.new_notebook(), _CELL.split(path.read_text())[1:]
    for tags, source in zip(parts[::2], parts[1::2], strict=True):
        source, metadata = re.sub("(?m)^# %", "%", source), {"tags": json.loads(tags or "[]")}
        book.cells.append(nbformat.v4.new_code_cell(source.strip(), metadata=metadata))
    return book


def check(path, folder):
    """Returns how many parkings have replaced the worker, and how many were refused."""
    refused = _REFUSED.get(path.stem, {})
    expected = on_a_plain_kernel(path, folder / "plain")
    shown, refusals = parked_after_every_cell(path, folder / "gpud")
    assert shown == expected
    assert refusals.keys() == refused.keys(), refusals
    assert all(reason in refusals[cell] for cell, reason in refused.items()), refusals
    return len(shown) - len(refusals), len(refusals)


def on_a_plain_kernel(path, folder):
    book = read(path)
    for cell in book.cells:
        cell.source = _CALL_OF_GPUD.sub("pass", cell.source)
    return _run(book, "python3", folder)


def parked_after_every_cell(path, folder):
    """What the cells show, and the refusals by the cell's number."""
    name, refusals, parkings = f"{os.urandom(4).hex()}.ipynb", {}, []

    def describe():
        return next(each for each in status()["learners"] if each["label"] == name)

    def park(cell, **_):
        command = [GPUD, "park", describe()["id"]]
        done = subprocess.run(command, capture_output=True, text=True, timeout=_PATIENCE)
        learner = describe()
        if done.returncode:
            refusals[cell.execution_count] = done.stderr
        else:
            parkings.append(cell.execution_count)
        assert learner["state"] == ("ready" if done.returncode else "parked")
        assert learner["parkings"] == len(parkings)
        # A cell that calls gpud ends with the call's result, and the kernel's receipt.
        if _CALL_OF_GPUD.search(cell.source.splitlines()[-1]):
            cell.outputs = [each for each in cell.outputs if each.output_type != "execute_result"]
        cell.outputs = [each for each in cell.outputs if not _RECEIPT.search(str(each.get("data")))]

    return _run(read(path), "gpud", folder, name, on_cell_executed=park), refusals


def _run(book, kernel, folder, name="plain.ipynb", **hooks):
    folder.mkdir()
    env = os.environ | {"JPY_SESSION_NAME": f"{folder}/{name}", "IPYTHONDIR": f"{folder}/ipython"}
    # ipykernel leaves descriptors 1 and 2 alone under pytest.
    env.pop("PYTEST_CURRENT_TEST", None)
    # The rounding of CPU kernels can depend on threads, and the order of a set on the seed.
    env |= {"OMP_NUM_THREADS": "1", "PYTHONHASHSEED": "0"}
    # The simulator cannot run the CUDA code that transformers would download.
    env["USE_HUB_KERNELS"] = "NO"
    client = NotebookClient(book, kernel_name=kernel, timeout=_PATIENCE, **hooks)
    client.execute(cwd=str(folder), env=env)
    cells = [cell for cell in book.cells if cell.cell_type == "code"]
    said = set()

    def if_new(notice):
        is_new = notice[1] not in said
        said.add(notice[1])
        return notice[0] if is_new else ""

    def normal(text):
        return _SAID_ONCE.sub(if_new, _without_noise(text.replace(str(folder), "FOLDER")))

    return [list(map(normal, _shown(cell, client))) for cell in cells]


def _shown(cell, client):
    """Each stream whole, since how it is cut up depends on timing, and then each display."""
    for stream in ("stdout", "stderr"):
        yield "".join(each.text for each in cell.outputs if each.get("name") == stream)
    yield from _displayed(cell.outputs, client.widget_state)


def _displayed(outputs, widgets):
    for output in outputs:
        yield from output.get("traceback", ())
        data = output.get("data", {})
        if view := data.get("application/vnd.jupyter.widget-view+json"):
            yield from _in_widget(view["model_id"], widgets)
            continue
        for kind, content in sorted(data.items()):
            is_image = kind.startswith("image/")
            yield hashlib.sha256(content.encode()).hexdigest() if is_image else str(content)


def _in_widget(model, widgets):
    """Its last state. The text beside it is that of its first frame."""
    state = widgets[model.removeprefix("IPY_MODEL_")]
    yield f"{state['_model_name']} {state.get('value')}"
    yield from _displayed(state.get("outputs", ()), widgets)
    for child in state.get("children", ()):
        yield from _in_widget(child, widgets)


def _without_noise(text):
    for pattern, instead in _NOISE:
        text = re.sub(pattern, instead, text)
    return text
