"""Runs cells in a learner, and parks, saves and restores a notebook.

    %%gpud net -i data -o score
    model = train(data)
    score = evaluate(model)

`%load_ext gpud` adds these magics. The gpud kernel has them from the start.

Magics:
    %%gpud NAME: Runs the cell in that learner, and makes it if need be. The cell's imports and
        definitions go along, and its variables stay there for later cells of any client. `-i x`
        sends a variable, always, and `-o y` brings one back. In a learner from `gpud.learner`, the
        object is the variable `NAME`. `--device`, `--memory`, `--exclusive`, `--queue-timeout` and
        `--recover` apply when the cell makes the learner.
    %gpud status: The same as `gpud.status()`.
    %gpud park NAME: Parks that learner.
    %gpud destroy NAME: Destroys that learner.

Magics of the gpud kernel:
    %gpud park [--force]: Parks the notebook when the cell ends. With `--force`, what cannot be
        saved is dropped, and named. A parking that a widget's callback asks for comes at the end of
        the next cell.
    %gpud checkpoint FILE [--force]: Writes the notebook to a file when the cell ends, even if a
        later line fails. If a variable cannot be saved, or a thread or task is running, the cell
        fails and names it. With `--force` the file is written without those, and the notebook still
        has them.
    %gpud restore FILE [--any-libraries]: Replaces all variables with the file's when the cell ends.
        The present ones are parked first, and stay if the file does not load. `--any-libraries`
        tries a file that other versions of its libraries wrote.
    %gpud recover: After a crash, replaces the variables with those of the last parking. That
        snapshot is kept for this if it takes at most a twentieth of the host's memory.
"""

from __future__ import annotations

import argparse
import ast
import importlib
import os
import shlex
import types
from typing import Any, NoReturn

from gpud._client import api
from gpud._remote.proxy import Proxy
from gpud._runtime import cells, wishes
from gpud._system import origins
from gpud._system.errors import Error, NoSuchLearner

#: The learners that `%%gpud` has made. Nothing else refers to them.
_made: dict[str, Proxy] = {}
#: The options that each of those was made with.
_options: dict[str, dict[str, Any]] = {}


_FILE_OPTIONS = {"checkpoint": "--force", "restore": "--any-libraries"}


def _usage(message: str) -> Exception:
    error: Exception = importlib.import_module("IPython.core.error").UsageError(message)
    return error


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise _usage(
            f"{message}; write %%gpud NAME [-i VARIABLE] [-o VARIABLE] [--device DEVICE] "
            "[--memory SIZE] [--exclusive] [--queue-timeout DURATION] [--recover DURATION]"
        )


def _names(groups: list[str]) -> list[str]:
    return [name for group in groups for name in group.split(",") if name]


def _is_definition(value: object) -> bool:
    """Whether a value is a module or a definition, which a cell gets without `-i`."""
    if isinstance(value, types.ModuleType | type | types.FunctionType | types.BuiltinFunctionType):
        return True
    return callable(value) and hasattr(value, "__qualname__") and not isinstance(value, Proxy)


def load_ipython_extension(shell: Any) -> None:
    def gpud(line: str, cell: str | None = None) -> object:
        if cell is None:
            return _line(shlex.split(line))
        _cell(shell, shlex.split(line), cell)
        return None

    # What `%gpud?` shows.
    gpud.__doc__ = __doc__
    shell.register_magic_function(gpud, "line_cell")


def _line(words: list[str]) -> object:
    if words in ([], ["status"]):
        return api.status()
    if words in (["park"], ["park", "--force"], ["recover"]):
        _wish(words)
        return None
    if words[0] in _FILE_OPTIONS:
        _wish_for_file(*words)
        return None
    if len(words) != 2 or words[0] not in ("park", "destroy"):
        raise _usage(
            "write %gpud status, %gpud park NAME, %gpud destroy NAME, or %%gpud NAME above a cell"
        )
    if (learner := _find(words[1])) is None:
        raise _usage(f"no learner is named {words[1]!r}; %gpud status lists them")
    if words[0] == "park":
        return api.park(learner)
    _made.pop(words[1], None)
    _options.pop(words[1], None)
    return api.destroy(learner)


def _wishes(command: str, for_a_learner: str) -> wishes.Wishes:
    """What is to be done with the whole notebook, when this cell ends."""
    if wishes.current is None:
        raise _usage(
            f'%gpud {command} needs the kernel "Python (gpud)", which '
            f"`gpud kernel install` adds; for a learner, write {for_a_learner}"
        )
    return wishes.current


def _wish(words: list[str]) -> None:
    wished = _wishes(" ".join(words), "%gpud park NAME")
    if words == ["recover"]:
        wished.recover = True
    else:
        wished.park = True
        wished.force |= "--force" in words


def _wish_for_file(command: str, *words: str) -> None:
    from gpud._snapshot import checkpoint_files

    wished, option = _wishes(command, f"gpud.{command}(...)"), _FILE_OPTIONS[command]
    files = [word for word in words if word != option]
    if len(files) != 1 or files[0].startswith("--"):
        raise _usage(f"write %gpud {command} FILE [{option}]")
    if getattr(wished, command) is not None:
        raise _usage(f"%gpud {command} acts when its cell ends, so a cell can have only one")
    path = checkpoint_files.full_path(os.path.expanduser(files[0]))
    if command == "checkpoint":
        wished.checkpoint = {"path": path, "with_loss": option in words}
    else:
        checkpoint_files.facts_of(path, "notebook")
        wished.restore = {"path": path, "any_libraries": option in words}


def _find(name: str) -> Proxy | None:
    try:
        return api.attach(name)
    except NoSuchLearner:
        return None


def _find_or_make(name: str, options: dict[str, Any]) -> Proxy:
    if (learner := _find(name)) is None:
        learner = _made[name] = api.learner(cells.Cells, name=name, **options)
        _options[name] = options
    # Rerunning the cell that made the learner is fine, so refuse only options that differ.
    made_with = _options[name] if _made.get(name) is learner else {}
    if other := [key for key, value in options.items() if made_with.get(key) != value]:
        flag = "--" + other[0].replace("_", "-")
        raise _usage(f"{flag} cannot change {name!r}, which exists; %gpud destroy {name} first")
    return learner


def _cell(shell: Any, words: list[str], cell: str) -> None:
    parser = _Parser(prog="%%gpud", add_help=False)
    parser.add_argument("name")
    parser.add_argument("-i", action="append", default=[])
    parser.add_argument("-o", action="append", default=[])
    for flag in ("--device", "--memory", "--queue-timeout", "--recover"):
        parser.add_argument(flag, default=argparse.SUPPRESS)
    parser.add_argument("--exclusive", action="store_true", default=argparse.SUPPRESS)
    options, main = parser.parse_args(words), origins.main()
    if missing := [name for name in _names(options.i) if name not in main]:
        raise _usage(f"-i names {', '.join(missing)}, which the notebook does not define")
    source = shell.transform_cell(cell)
    used = {node.id for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name)}
    hidden = shell.user_ns_hidden
    definitions = {
        n: main[n] for n in used if n in main and n not in hidden and _is_definition(main[n])
    }

    learner = _find_or_make(
        options.name, {k: v for k, v in vars(options).items() if k not in ("name", "i", "o")}
    )
    if options.i:
        api.push(learner, *_names(options.i))
    try:
        own, _ = api.target_of(learner, "apply")
        own.take_outputs(
            api.apply(learner, cells.Cell(options.name, source, definitions, _names(options.o)))
        )
    except NameError as error:
        name = str(error).partition("'")[2].partition("'")[0]
        if name in main:
            raise Error(
                f"`{name}` is in the notebook, not in the learner", f"add -i {name}"
            ) from error
        raise
