"""Which files are the user's own."""

import json
import os

import gpud
import pytest
from gpud._system import origins
from gpud._wire import faults


@pytest.mark.parametrize(
    ("path", "is_library"),
    [
        ("/home/me/ml-packages/model.py", False),
        ("/home/me/my-site-packages/model.py", False),
        (os.path.dirname(os.__file__) + "_models/model.py", False),
        # Beside gpud's own folder, which is in site-packages only when the wheel is tested.
        (os.path.dirname(gpud.__file__) + "_models/model.py", "site-packages" in gpud.__file__),
        ("/opt/env/lib/python3.12/site-packages/torch/__init__.py", True),
        ("/usr/lib/python3/dist-packages", True),
        (json.__file__, True),
        (gpud.__file__, True),
    ],
)
def test_only_an_installed_file_is_a_librarys(path, is_library):
    assert origins.is_library(path) == is_library
    with pytest.raises(ZeroDivisionError) as raised:
        exec(compile("1 / 0", path, "exec"))
    assert (path in faults.explain(raised.value)) != is_library


def test_what_pip_has_put_in_any_folder_is_a_librarys(tmp_path):
    (tmp_path / "nets-1.0.dist-info").mkdir()
    (tmp_path / "nets-1.0.dist-info/RECORD").write_text("nets/layers.py,sha256=x,1\nsix.py,,\n")
    files = "nets/layers.py", "six.py", "train.py", "own/nets/layers.py"
    assert [origins.is_library(str(tmp_path / each)) for each in files] == [
        True,
        True,
        False,
        False,
    ]
