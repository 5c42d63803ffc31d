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


def test_an_import_with_an_alias_or_by_importlib_has_its_side_effect(no_torch, tmp_path):
    names = "own", "kit/inner", "site-packages/small", "named", "plugins/found"
    for name in names:
        (path := tmp_path / f"{name}.py").parent.mkdir(exist_ok=True)
        path.write_text(f"import mimetypes; mimetypes.add_type({name!r}, '.{path.stem}')")
    source = """
        import importlib, mimetypes, os
        sys.path.append(os.path.abspath("site-packages"))
        import own as a, kit.inner as b, small as c
        importlib.import_module("named")
        for file in os.listdir("plugins")[:1]:
            stem = file[:-3]
            importlib.import_module(f"plugins.{stem}")
        def kinds(_):
            suffixes = "own inner small named found".split()
            return [mimetypes.guess_type(f"a.{each}")[0] for each in suffixes]
        assert gpud.apply(gpud.learner(dict), kinds) == kinds(None) and all(kinds(None))
    """
    script(source, cwd=tmp_path)
