"""Diverts a Mersenne Twister to other numbers. Seeding it would take longer than a short call."""

from __future__ import annotations

import random
from collections.abc import Callable

#: The size of a twister's 624 words.
STATE_BYTES = 624 * 4
#: The generator is linear, and a shuffle of byte values is not, so the two streams are unrelated.
_SHUFFLE = bytes(random.Random(0).sample(range(256), 256))


def divert(words: memoryview, *flags: memoryview) -> Callable[[], None]:
    """Changes live words, and clears the flags of cached numbers. Returns what undoes that."""
    before = words.tobytes()
    words[:] = before.translate(_SHUFFLE)
    raised = [flag for flag in flags if flag[0]]
    for flag in raised:
        flag[0] = 0

    def undo() -> None:
        words[:] = before
        for flag in raised:
            flag[0] = 1

    return undo
