"""Each notebook shows the same on the gpud kernel, parked after every cell, as on a plain one."""

import parked_notebooks
import pytest
from support import ROOT

NOTEBOOKS = [*ROOT.glob("examples/*.ipynb"), *parked_notebooks.TUTORIALS.glob("*.py")]


@pytest.mark.parametrize("path", sorted(NOTEBOOKS), ids=lambda path: path.stem)
def test_notebook(path, device, tmp_path, record_property):
    record_property("parkings", parked_notebooks.check(path, tmp_path))
