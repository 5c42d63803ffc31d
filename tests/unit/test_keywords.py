"""How `--arg name=value` reaches a function."""

from pathlib import Path
from typing import Optional

import pytest
from gpud._system.errors import InvalidRequest
from gpud._training import keywords


def function(
    free=None,
    text: str = "",
    name="resnet",
    maybe: Optional[str] = None,  # noqa: UP045
    later: "int | None" = None,
    path: Path = Path(),
    rate: float = 0.1,
    size=0,
    flag=False,
    sizes: list[int] | None = None,
    names: list[str] | None = None,
):
    pass


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("free", "3", 3),
        ("free", "1e-4", 1e-4),
        ("free", "true", True),
        ("free", "None", None),
        ("free", "64,32", (64, 32)),
        ("free", "007", "007"),
        ("free", "a=b c", "a=b c"),
        ("free", "2024-01-02", "2024-01-02"),
        ("free", "nan", "nan"),
        ("free", "", ""),
        ("text", "1.10", "1.10"),
        ("text", "None", "None"),
        ("name", "18", "18"),
        ("maybe", "2024", "2024"),
        ("maybe", "None", None),
        ("later", "4", 4),
        ("path", "2024", Path("2024")),
        ("rate", "1", 1),
        ("size", "auto", "auto"),
        ("flag", "False", False),
        ("flag", "FALSE", False),
        ("sizes", "[1, 2]", [1, 2]),
        ("names", '["a"]', ["a"]),
    ],
)
def test_a_value_is_a_literal_unless_text_is_wanted(name, text, value):
    found = keywords.read(function, {name: text}, "f()")[name]
    assert (found, type(found)) == (value, type(value))


@pytest.mark.parametrize(
    "given", [{"flag": "no"}, {"rate": "0,5"}, {"later": "1.5"}, {"later": "x"}, {"other": "1"}]
)
def test_what_does_not_suit_is_refused(given):
    with pytest.raises(InvalidRequest):
        keywords.read(function, given, "f()")
