"""Nothing tells users to install gpud by name, since no package index has this product under it."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PLACES = (
    "*.md docs/**/*.md */src/**/*.rs python/**/*.py proto/**/*.proto examples/**/* systemd/**/*"
)
BY_NAME = re.compile(
    r"""
    \b(pip[3x]?\ install | uv\ add | uv\ tool\ install | (conda|mamba|cargo)\ install)
    (\ +[^\s`#&;|,]+)*?                  # options, and other packages
    \ +\\?["']?gpud(?!(\[\w+\])?\ ?@)    # `gpud @ URL` names its source
    (?![\w./-]*[\w/*])                   # and so does a path
    (?!'s)
    """,
    re.VERBOSE,
)


def test_no_message_or_page_installs_gpud_by_name():
    files = [path for place in PLACES.split() for path in ROOT.glob(place) if path.is_file()]
    assert {".md", ".rs", ".py", ".ipynb"} <= {path.suffix for path in files}
    found = {
        str(path.relative_to(ROOT)): match[0]
        for path in files
        if (match := BY_NAME.search(path.read_text(errors="replace")))
    }
    assert found == {}


@pytest.mark.parametrize(
    ("text", "is_by_name"),
    [
        ("run `pip install gpud`.", True),
        ("Or pip install gpud.", True),
        ("pip3 install --upgrade gpud", True),
        ("{python} -m pip install --force-reinstall 'gpud[kernel]'", True),
        ('"%pip install torch \\"gpud>=0.1\\""', True),
        ("uv add gpud", True),
        ("pip install gpud-*.whl", False),
        ("pip install 'gpud-0.1.0-py3-none-manylinux_2_28_x86_64.whl[kernel]'", False),
        ("pip install ./gpud gpud/", False),
        ("pip install 'gpud[kernel] @ git+URL'", False),
        ("pip install '.[kernel]'  # gpud and its kernel", False),
        ("pip install . && gpud doctor", False),
        ("run `pip install` with the path of gpud's wheel", False),
    ],
)
def test_each_way_to_say_it_is_seen(text, is_by_name):
    assert bool(BY_NAME.search(text)) == is_by_name
