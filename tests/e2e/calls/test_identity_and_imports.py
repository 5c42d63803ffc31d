"""A sentinel comes back as itself, and a function's import for a side effect is repeated."""

from support import script

MODULE = """
import mimetypes
mimetypes.add_type("text/odd", ".odd")
class Marker: pass
NOTHING, MARKER = object(), Marker()
"""
SOURCE = """
import dataclasses, importlib, mimetypes
UNSET = object()
@dataclasses.dataclass
class Options:
    rate: object = UNSET
def main():
    import plugin
    return gpud.apply(learn, lambda _: mimetypes.guess_type("a.odd")[0])
learn = gpud.learner(dict)
assert main() == "text/odd"

def sentinels(_):
    module = importlib.import_module("plugin")
    return UNSET, Options().rate, dataclasses.MISSING, module.NOTHING, module.MARKER
assert all(a is b for a, b in zip(gpud.apply(learn, sentinels), sentinels(None), strict=True))
assert gpud.apply(learn, lambda _: Options()).rate is UNSET
new = gpud.apply(learn, lambda _: [object(), importlib.import_module("plugin").Marker()])
assert all(isinstance(each, gpud.Proxy) for each in new)
"""


def test_sentinels_and_side_effects_are_as_in_local_code(no_torch, tmp_path):
    (tmp_path / "plugin.py").write_text(MODULE)
    script(SOURCE, cwd=tmp_path)
