"""What the caller has done to modules, its own and libraries', follows it into calls."""

import subprocess
import sys

import pytest
from support import script

pytestmark = pytest.mark.usefixtures("no_torch")

SETTINGS = """
import dataclasses, os, time
BATCH, RUN, PID, DOOMED = 16, f"runs/{time.time_ns()}", os.getpid(), 1
CONFIG, NAMES, TRANSFORM = {"lr": 0.1, "net": {"depth": 2}, "steps": 0}, ["a"], None
@dataclasses.dataclass
class Options:
    epochs: int = 1
options = Options()
class Defaults:
    rate = 1
ROWS = [{"label": 0} for _ in range(5000)]
MODELS, _connection = {}, None
def register(cls):
    assert cls.__name__ not in NAMES
    NAMES.append(cls.__name__)
    MODELS[cls.__name__] = cls
    return cls
def connect():
    global _connection
    _connection = _connection or __import__("threading").Lock()
    return _connection.locked()
def look(_=None):
    return repr((
        BATCH, RUN, CONFIG["lr"], CONFIG["net"], NAMES, TRANSFORM and TRANSFORM(2), options,
        Defaults.rate, sorted(MODELS), "DOOMED" in globals(), connect(), ROWS[-2:], len(ROWS),
    ))
"""
CHANGES = """
learn = gpud.learner(dict)
def check():
    local = settings.look()
    assert gpud.apply(learn, settings.look) == local, (gpud.apply(learn, settings.look), local)
    assert gpud.isolated(settings.look)() == local, (gpud.isolated(settings.look)(), local)
check()
gpud.apply(learn, lambda _: settings.CONFIG.update(steps=7))
for value in 3, 4:
    setattr(settings, "BATCH", value)
    check()
    settings.CONFIG["net"]["width"] = value
    settings.options.epochs = settings.Defaults.rate = value
    check()
    settings.NAMES.append(str(value))
    settings.TRANSFORM = lambda x: x * value
    check()
del settings.DOOMED
settings.ROWS.append({"label": 1})
check()
settings.ROWS[-2]["label"] = 2
assert gpud.isolated(settings.look)() == settings.look()
check()
gpud.park(learn)
settings.BATCH = 5
check()
print(gpud.apply(learn, lambda _: (settings.CONFIG["steps"], settings.PID != PID)))
print(gpud.isolated(lambda: (settings.look(), models.Net.__name__, settings.look()))()[1:]
      == ("Net", settings.look()))
settings.TRANSFORM = __import__("threading").Lock()
try:
    gpud.apply(learn, settings.look)
except gpud.TransferError as error:
    print("settings.TRANSFORM" in str(error), len(learn))
"""
BEFORE = """
import os, settings, models
PID = os.getpid()
settings.BATCH, settings.CONFIG["lr"], settings.Defaults.rate = 64, 0.5, 2
settings.CONFIG["net"]["heads"] = 8
@settings.register
class Mine:
    def forward(self): pass
"""


@pytest.mark.parametrize(
    "order", ["import gpud\n" + BEFORE, BEFORE + "import gpud\n"], ids=["gpud first", "gpud last"]
)
def test_variables_of_the_users_modules_follow(tmp_path, order):
    (tmp_path / "settings.py").write_text(SETTINGS)
    (tmp_path / "models.py").write_text("import settings\n@settings.register\nclass Net: pass")
    command = [sys.executable, "-c", order + CHANGES]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.stdout == "(7, True)\nTrue\nTrue 0\n", done.stderr


LIBRARY = """
LIMIT, STRICT, ALIASES, _backend, _is_ready = 2 ** 10, True, {"a": 1}, "slow", False
_models, _homes, _sizes = {}, {}, {}
def set_backend(name):
    global _backend
    _backend = name
def register_model(function):
    _models[function.__name__], _homes[function.__name__] = function, function.__module__
    return function
def register_size(cls, size): _sizes[cls] = size
def start():
    global _is_ready
    was_ready, _is_ready = _is_ready, True
    return was_ready
def act(): return "relu"
def other(): return "gelu"
class Wrapper:
    def __init__(self, cls): self.cls = cls
class Table:
    rows = 10
    def show(self): return "plain"
def look(_=None):
    return (
        LIMIT, STRICT, dict(ALIASES), _backend, {k: (f(), _homes[k]) for k, f in _models.items()},
        [(cls.size, size) for cls, size in _sizes.items()],
        act(), Table.rows, Table().show(), hasattr(Table, "extra") and Table.extra.cls.size,
    )
"""


def test_a_librarys_variables_registrations_and_patches_follow_between_calls(tmp_path):
    (site := tmp_path / "site-packages").mkdir()
    (site / "library.py").write_text(LIBRARY)
    source = f"""
        sys.path.append({str(site)!r})
        import library
        from unittest import mock
        library.LIMIT = None
        library.start()
        def check():
            local = library.look()
            assert gpud.apply(learn, library.look) == local, gpud.apply(learn, library.look)
            assert gpud.isolated(library.look)() == local, gpud.isolated(library.look)()
        def main():
            check()
            library.STRICT, library.Table.rows = False, 3
            check()
            library.set_backend("fast")
            check()
            library.ALIASES["b"] = 2
            check()
            for size in 1, 2:
                @library.register_model
                def pocket(size=size): return size
                check()
                library.Table.show = lambda self, size=size: size
                check()
            class Extra: size = 5
            library.Table.extra = library.Wrapper(Extra)
            check()
            library.register_size(Extra, 6)
            check()
            own = library.act
            for each in library.other, own, (lambda: "mine"), own:
                library.act = each
                check()
            with mock.patch("library.other", lambda: "mock"):
                print(gpud.apply(learn, lambda _: library.other()))
            print(gpud.apply(learn, lambda _: library.other()))
            del library.Table.extra
            gpud.park(learn)
            print(gpud.apply(learn, lambda _: (hasattr(library.Table, "extra"), library.start())))
        learn = gpud.learner(dict)
        main()
    """
    assert script(source) == "mock\ngelu\n(False, False)\n"


def test_the_configuration_of_jax_sklearn_and_pandas_travels_both_ways():
    source = """
        import jax, pandas as pd, sklearn
        def look(_):
            return jax.config.jax_enable_x64, sklearn.get_config()["working_memory"], (
                pd.options.display.max_rows, hasattr(pd.Series([1]), "labels"))
        def change(_):
            jax.config.update("jax_enable_x64", False), sklearn.set_config(working_memory=7)
            pd.set_option("display.max_rows", 7)
        jax.config.update("jax_enable_x64", True)
        learn = gpud.learner(dict)
        pd.options.display.max_rows = 5
        @pd.api.extensions.register_series_accessor("labels")
        class Labels:
            def __init__(self, series): pass
        with sklearn.config_context(working_memory=5):
            print(gpud.apply(learn, look))
        print(gpud.apply(learn, look)[1])
        gpud.apply(learn, change)
        print(look(None))
    """
    lines = ["(True, 5, (5, True))", "1024", "(False, 7, (7, True))"]
    assert script(source).splitlines() == lines
