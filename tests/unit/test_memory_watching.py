"""The limit that holds while a snapshot is written."""

import mmap
import resource
import subprocess

import pytest
from gpud._system import memory, proc


def limit(pid=0):
    return resource.prlimit(pid, resource.RLIMIT_DATA)


def test_with_room_an_untouched_mapping_may_exceed_the_free_memory(monkeypatch):
    free = 8 * sum(proc.sizes("self/status", "RssAnon", "VmSwap")) + (64 << 20)
    monkeypatch.setattr(memory, "headrooms", lambda: iter([free]))
    with memory.watching(lambda: None):
        memory.map_file(-1, 2 * free // mmap.PAGESIZE * mmap.PAGESIZE)


def test_the_limit_is_lifted_here_and_in_a_process_that_was_started_under_it(monkeypatch):
    _held, before = b"x" * (32 << 20), limit()
    monkeypatch.setattr(memory, "headrooms", lambda: iter([64 << 20]))
    with pytest.raises(memory.HostMemoryError), memory.watching(lambda: None):
        child = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
        bytearray(128 << 20)
    with child:
        assert limit() == limit(child.pid) == before
