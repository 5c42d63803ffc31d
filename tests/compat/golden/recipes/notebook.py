"""Parks two learners that a real kernel has made with `%%gpud` cells."""

import nbclient
import nbformat

CELLS = [
    """
%load_ext gpud
import gpud
from gpud._worker.cells import Cells
# As the magic makes them, but kept, so that they outlast the kernel.
kept = [gpud.learner(Cells, name=name, keep=True) for name in ("cells", "widget")]
start = 10
""",
    """%%gpud cells -i start
total = start + 1
def add(amount):
    global total
    total += amount
    return total
""",
    """%%gpud widget
import ipywidgets
bar = ipywidgets.IntProgress(3)
kernel = get_ipython().kernel
""",
    "[each.purge() for each in kept]",
]
notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS)))
nbclient.execute(notebook, kernel_name="python3")
