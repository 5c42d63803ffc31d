"""A stamp changes with every write, whether or not the kernel tracks them."""

import mmap
import os
import random
import zlib

import pytest
from gpud._system import writes

SIZE = 4 << 20


@pytest.fixture(params=["tracked", "read"], autouse=True)
def way(request, monkeypatch):
    if request.param == "read":
        monkeypatch.setattr(writes, "_WATCHED_BYTES", 2 * SIZE)
    elif not writes.are_tracked():
        pytest.skip("this kernel does not track writes")


def test_overlapping_views_each_see_every_write():
    dice, whole, keep = random.Random(0), memoryview(bytearray(SIZE)), []
    places = [(start, start + SIZE // 2) for start in (0, 5, SIZE // 4, SIZE // 2)]
    stamps = {place: writes.stamp(whole[slice(*place)]) for place in places}
    written = dict.fromkeys(places, False)
    for _ in range(300):
        start, end = place = dice.choice(places)
        if dice.random() < 0.4:
            at = dice.choice([start, end - 1, dice.randrange(start, end)])
            whole[at] += 1
            written |= {each: True for each in places if each[0] <= at < each[1]}
            continue
        now = writes.stamp(whole[start:end])
        assert (now != stamps[place]) == written[place]
        assert writes.checksum(whole[start:end], keep) == zlib.crc32(whole[start:end])
        stamps[place], written[place] = now, False


def test_a_write_by_another_process_to_shared_memory_shows():
    view = memoryview(mmap.mmap(-1, SIZE))
    view[:] = bytes(SIZE)
    before = writes.stamp(view)
    if (child := os.fork()) == 0:
        view[SIZE // 2] = 1
        os._exit(0)
    os.waitpid(child, 0)
    assert writes.stamp(view) != before
