"""Finds in a function's bytecode the loops around one instruction, and the names that they read."""

from __future__ import annotations

import collections
import dis
import functools
import itertools
from types import CodeType
from typing import NamedTuple

_JUMPS = frozenset((*dis.hasjrel, *dis.hasjabs))
_LEAVING = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
#: Begins a local variable's name, which is not that of a global or an attribute.
LOCAL = "."
_RESULTS = ("RETURN_VALUE", "YIELD_VALUE", "FOR_ITER")
_Graph = dict[int, list[int]]


class Loop(NamedTuple):
    reads: frozenset[str]
    #: Those of them that decide when it ends.
    decides: frozenset[str]
    #: Whether it sleeps, and has no sequence or count to come to the end of.
    waits: bool


@functools.lru_cache(256)
def around(code: CodeType, offset: int) -> list[Loop]:
    steps = {each.offset: each for each in dis.get_instructions(code)}
    start = max(at for at in steps if at <= max(offset, 0))
    usual, every = _flow(code, list(steps.values()))
    backward = collections.defaultdict(list)
    for at, targets in every.items():
        for target in targets:
            backward[target].append(at)
    found = []
    for head in {to for at, targets in usual.items() for to in targets if to <= min(at, start)}:
        if body := _reach(every, start, head) & _reach(backward, start, head):
            exits = {at for at in body if _is_test(steps[at]) and not body.issuperset(usual[at])}
            found.append(_loop([steps[at] for at in sorted(body)], exits))
    return found


def _is_test(step: dis.Instruction) -> bool:
    return step.opcode in _JUMPS and "_IF_" in step.opname


def _flow(code: CodeType, steps: list[dis.Instruction]) -> tuple[_Graph, _Graph]:
    """Where each instruction can lead, without exceptions and with them."""
    usual: _Graph = {}
    for step, after in itertools.zip_longest(steps, steps[1:]):
        is_jump = step.opcode in _JUMPS
        always_jumps = is_jump and step.opname.startswith("JUMP") and not _is_test(step)
        goes_on = not always_jumps and step.opname not in _LEAVING
        usual[step.offset] = [after.offset] if after and goes_on else []
        usual[step.offset] += [step.argval] * is_jump
    every = {at: list(targets) for at, targets in usual.items()}
    table = getattr(dis.Bytecode(code), "exception_entries", ())
    guarded = [(each.start, each.end, each.target) for each in table]
    # Python 3.10 has no table. A `try` names its handler, which follows its block.
    guarded += [(s.offset, s.argval, s.argval) for s in steps if s.opname == "SETUP_FINALLY"]
    for start, end, handler in guarded:
        for at in every.keys() & range(start, end):
            every[at].append(handler)
    return usual, every


def _reach(graph: _Graph, start: int, head: int) -> set[int]:
    """What `start` leads to without going above `head`, which would take it to an outer loop."""
    found, pending = set[int](), [start]
    for at in pending:
        fresh = {each for each in graph.get(at, ()) if each >= head} - found
        found |= fresh
        pending += fresh
    return found


def _names(step: dis.Instruction) -> set[str]:
    # Python 3.13 has two local variables in one step, and keys may come as a tuple.
    values = step.argval if type(step.argval) is tuple else (step.argval,)
    return {LOCAL * ("_FAST" in step.opname) + each for each in values if type(each) is str}


@functools.lru_cache(256)
def of_result(code: CodeType) -> frozenset[str]:
    """The names that decide what a function returns, yields or raises."""
    steps = list(dis.get_instructions(code))
    ends = {each.offset for each in steps if _is_test(each) or each.opname in _RESULTS}
    return frozenset(_trace(steps, ends).decides)


def _loop(body: list[dis.Instruction], exits: set[int]) -> Loop:
    reads, decides, counts = _trace(body, exits)
    waits = "sleep" in reads and not counts and all(each.opname != "FOR_ITER" for each in body[:2])
    return Loop(frozenset(reads), frozenset(reads if waits else decides), waits)


class _Traced(NamedTuple):
    reads: set[str]
    decides: set[str]
    #: Whether one of those is added to, as in `step += 1`.
    counts: bool


def _trace(body: list[dis.Instruction], exits: set[int]) -> _Traced:
    """A variable that decides passes that on to what it has been computed from."""
    reads, decides, statement = set[str](), set[str](), set[str]()
    sources: dict[str, set[str]] = collections.defaultdict(set)
    counters, adds = set[str](), False
    for step in body:
        adds |= step.opname in ("INPLACE_ADD", "INPLACE_SUBTRACT") or step.argrepr in ("+=", "-=")
        if "LOAD_" in step.opname:
            statement |= _names(step)
            reads |= statement
        if step.opname.startswith("STORE_"):
            for name in _names(step):
                sources[name] |= statement
            counters |= _names(step) if adds else set()
            adds = False
        if step.offset in exits:
            decides |= statement
        if step.opcode in _JUMPS or step.opname.startswith(("STORE_", "POP_TOP")):
            statement = _names(step) if "_LOAD_" in step.opname else set()
    pending = list(decides)
    for name in pending:
        pending += sources[name] - decides
        decides |= sources[name]
    return _Traced(reads, decides, not decides.isdisjoint(counters))
