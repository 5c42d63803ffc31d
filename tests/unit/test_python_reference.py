"""The Python reference is what the docstrings say, and those describe all that is public."""

import inspect
import runpy
import types
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "docs/reference/generate.py"
generate = types.SimpleNamespace(**runpy.run_path(str(SCRIPT)))


def listed(value, title):
    sections = dict(filter(None, map(generate.section, inspect.getdoc(value).split("\n\n"))))
    return {name for names, _ in generate.entries(sections.get(title, "")) for name in names}


def test_the_page_is_up_to_date():
    assert generate.PAGE.read_text() == generate.page(), "run `make reference`"


@pytest.mark.parametrize("name", generate.public())
def test_a_public_name_is_described_with_its_arguments_or_fields(name):
    value = generate.public()[name]
    # A dataclass without a docstring is given its signature as one.
    assert value.__doc__ and not value.__doc__.startswith(f"{name}(")
    if inspect.isfunction(value) or listed(value, "Args"):
        assert listed(value, "Args") == {*inspect.signature(value).parameters}
    if inspect.isclass(value):
        fields = {
            key for cls in generate.own_classes(value) for key in inspect.get_annotations(cls)
        }
        assert {key for key in fields if key[0] != "_"} <= listed(value, "Attributes")
        assert [key for key, each in generate.members(value).items() if not each.__doc__] == []


def test_a_docstring_becomes_markdown():
    docstring = """Does it.

        first()

        second()

    See
    docs/parking.md.

    Args:
        a, b: Two
            lines: of text.
        x.<graph: saved>: A path.

    Notes:
        - One
          more.
        - Two.
    """
    assert generate.markdown(docstring).split("\n\n") == [
        "Does it.",
        "```python\nfirst()",
        "second()\n```",
        "See [parking.md](../parking.md).",
        "**Args**",
        "- `a`, `b`: Two lines: of text.\n- `x.<graph: saved>`: A path.",
        "**Notes**",
        "- One more.\n- Two.",
    ]
