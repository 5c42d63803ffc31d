"""Keeps code that runs a second time, such as a module's top level, from changing existing files.

The first run has had its effects, and what is in those files now is the work of the program. So
the second may make files that are missing. It writes the others to drafts, which it reads back,
and neither removes nor renames them. What it leaves open then leads to the real files.
It may connect to servers, but sends them no request that could have an effect.

The guards stand at the calls by which Python reaches the kernel, and only during the run. Whatever
goes round them, such as native code, is stopped by a tracer, and the import is refused. Where
nothing can follow the run, or it would hand work to an older thread or process, it is refused too.

In detail:

- Making a folder that exists does nothing. Native code that removes or renames gets an error.
- A change to a file's contents that cannot be drafted is refused: one from native code, a library's
  subprocess or SQLite, or in a file over 64 MiB that is not mapped. So is a mapped file that has
  shrunk. A write to another module's memmap goes to private memory.
- A command runs again, but its changes to existing files fail. The import is then refused if it
  takes the result of a command that fails. It is also refused if a command sends a request, or
  still runs 2 s after the import, which ends it.
- An HTTP/1 request gets the answer that the first run got, as `first_answers` says, or is refused.
  Only a download from a host of files, such as S3 or Hugging Face's Hub, is sent again.
- Reading is allowed from PostgreSQL, MySQL, Redis and MongoDB, also through Python's `ssl`. SQL may
  call only well-known functions, through a view too, as `databases` says. What native code encrypts
  is refused.
- A thread that outlasts it stays watched, as `late_threads` says. A process of `multiprocessing`
  must finish or wait for work within 2 s. Logging and printing may use older threads, and a
  `ThreadPoolExecutor`'s tasks run on new ones. No alarm or `Timer` may stay set.
- Its finalisers and its Ctrl-C handler are left to the caller, as `exit_duties` says.
- A learner that the run makes or attaches to is a placeholder. Using it, or making an isolated
  call, is refused.
- Libraries' imports and caches are exempt. So are name lookups, NTP, logs, drivers, displays,
  gpud's daemon and a server in the worker itself.
- Under the seccomp filter that replaces `ptrace` (Linux 5.9), a program that the run starts can
  neither make files nor send to a server. A forked child can.
"""

from __future__ import annotations

import contextlib
import dis
import inspect
import signal
import threading
import types
from collections.abc import Iterable, Iterator
from typing import Any

from gpud._runtime import databases, exit_duties, first_answers, guards, hand_offs
from gpud._runtime.gates import GATES
from gpud._runtime.second_run import Run, Stopped, active, as_part_of, current, refusal, runs
from gpud._system import sources, system_calls
from gpud._system.errors import TransferError

#: By a module's code, the refusal that has cost a library its thread. It could pass without that.
_final: dict[types.CodeType, TransferError] = {}


@contextlib.contextmanager
def existing_files(
    expected: Iterable[str] = GATES, module: str | None = None, is_trial: bool = False
) -> Iterator[list[str]]:
    """Yields what has been hindered. `expected` names the libraries that may be imported.

    What a trial leaves open never leads to the real files.
    """
    if (run := current()) is not None:
        guards.put_up(expected)
        yield run.hindered
        return
    active.append(run := Run())
    runs[threading.current_thread()] = run
    try:
        try:
            guards.put_up(expected)
            yield run.hindered
        except Exception as error:
            if not run.hindered or isinstance(error, TransferError):
                raise
            what = f"raised {error!r}, after {run.hindered[-1]} was stopped"
            raise refusal(what, module) from error
        finally:
            guards.end(run)
            is_cut_short = run.leftovers.end()
            if run.tracing:
                run.leftovers.end_tracing(run.tracing)
            lost = run.drafts.lost_by_threads()
            failed = (
                [] if is_trial else run.drafts.attach(run.tracing.mapped if run.tracing else {})
            )
        if is_cut_short:
            raise refusal("would leave a command running a second time", module)
        if lost:
            raise refusal(f"has cost a thread what it wrote to {lost[0]} meanwhile", module)
        if failed:
            raise refusal(f"would remake {failed[0]}, which has since shrunk or gone", module)
    finally:
        run.drafts.discard()


@contextlib.contextmanager
def files(code: types.CodeType) -> Iterator[None]:
    """Runs around a module's code."""
    if _final and code in _final:
        raise _final[code].with_traceback(None)
    names = {name for each in sources.nested(code) for name in each.co_names}
    with existing_files(names, code.co_filename):
        run: Any = current()
        outer, run.module = run.module, code.co_filename
        if reaches_a_module := _names_a_module(names):
            as_part_of(None, run.drafts.cover_mappings, run.spares)
        try:
            is_active = _calls(code) or (reaches_a_module and _changes_an_item(code))
            if is_active:
                as_part_of(None, databases.look_again, run)
            with (
                exit_duties.left_to_the_caller(code.co_filename, names, outer is None),
                hand_offs.refused(run, names, is_active),
                _traced(run, code.co_filename) if is_active else contextlib.nullcontext(),
                _without_late_threads(run, outer is None),
                _without_an_alarm(),
            ):
                yield
            if run.refusal:
                raise run.refusal
            first_answers.check(code.co_filename)
        except Stopped as request:
            run.refusal = run.refusal or refusal(f"would repeat {request}", code.co_filename)
            if run.leftovers.started.has_stopped_a_librarys:
                _final[code] = run.refusal
            raise run.refusal from None
        except TransferError as error:
            run.refusal = error
            raise
        finally:
            run.module = outer
            if outer is None:
                run.refusal = None


@contextlib.contextmanager
def _without_an_alarm() -> Iterator[None]:
    was_set = any(signal.getitimer(signal.ITIMER_REAL))
    try:
        yield
    finally:
        is_left = not was_set and any(signal.setitimer(signal.ITIMER_REAL, 0))
    if is_left:
        raise Stopped("what its alarm does later")


@contextlib.contextmanager
def _without_late_threads(run: Run, is_outermost: bool) -> Iterator[None]:
    started = run.leftovers.started
    earlier = set(started.threads)
    try:
        yield
        with hand_offs.unwatched():
            # It may also have given work to a thread that a module which it imports has started.
            started.settle(set() if is_outermost else earlier)
            if run.tracing and is_outermost:
                run.leftovers.wait_for_native_threads()
    finally:
        late = is_outermost and started.threads and started.stop(run.maps_a_file())
    if late:
        raise Stopped(late)


def _names_a_module(names: set[str]) -> bool:
    """Whether code with these names can reach another of the user's modules."""
    parts = {part for name in names for part in name.split(".")}
    return any(name.rpartition(".")[2] in parts for name in list(sources.imported))


@contextlib.contextmanager
def _traced(run: Run, module: str) -> Iterator[None]:
    tracing, faults, of_commands = run.traced(), list[str](), list[str]()

    def look() -> None:
        for how, what in tracing.stopped():
            # The user's own command just fails, which is harmless unless the module notices.
            is_own = how.isupper() and run.leftovers.has_commands and not run.has_librarys_command
            is_sent = how.lower() == system_calls.SENT
            run.hindered.append(what if is_sent else f"a change to {what}")
            fault = f"would {'repeat' if is_sent else 'change'} {what}"
            # The listener gives a program /dev/null to write to, so that does not make it fail.
            if how.isupper() and (how.lower() == system_calls.REMOVED or not tracing.is_listening):
                of_commands.append(fault)
            # A library may hide the failure, and go on without its file.
            # And an answer that a command lacks may be looked for in a pipe or in any new file.
            if is_sent or (how.lower() != system_calls.REMOVED and not is_own):
                faults.append(fault)

    def give_up(*_: object) -> None:
        """A child, a thread or a write has been stopped, so the import might wait without end."""
        if run.handed:
            raise Stopped(run.handed)
        if not faults:
            look()
            if faults:
                raise Stopped

    is_told = threading.current_thread() is threading.main_thread()
    before = signal.signal(system_calls.RESUME, give_up) if is_told else None
    try:
        with tracing.following(True):
            yield
    finally:
        if is_told:
            signal.signal(system_calls.RESUME, before or signal.SIG_DFL)
        look()
        if faults:
            raise refusal(faults[0], module)
    if of_commands and run.commands.has_any_failed():
        raise refusal(of_commands[-1], module)


def _calls(code: types.CodeType) -> bool:
    """Whether it calls anything as it runs, other than to make a class or when run as a script."""
    steps, count, end = list(dis.get_instructions(code)), 0, 0
    for at, step in enumerate(steps):
        if step.argval == "__main__" and _is_test_for_script(steps[at - 1 : at + 4]):
            end = next(each.argval for each in steps[at:] if "JUMP" in each.opname)
        elif step.offset >= end:
            is_call = step.opname.startswith("CALL") and "INTRINSIC" not in step.opname
            count += is_call - (step.opname == "LOAD_BUILD_CLASS")
    bodies = (each for each in code.co_consts if type(each) is types.CodeType)
    return count > 0 or any(_calls(e) for e in bodies if not e.co_flags & inspect.CO_NEWLOCALS)


def _changes_an_item(code: types.CodeType) -> bool:
    """That may write to a file that another module has open, as for HDF5 or `dbm`."""
    steps = list(dis.get_instructions(code))
    changes = (at for at, e in enumerate(steps) if e.opname in ("STORE_SUBSCR", "DELETE_SUBSCR"))
    return any(steps[at - 2].argval != "__annotations__" for at in changes)


def _is_test_for_script(steps: list[dis.Instruction]) -> bool:
    is_test = [each.argval for each in steps[:3]] == ["__name__", "__main__", "=="]
    return is_test and any(each.opname.endswith("IF_FALSE") for each in steps[3:])
