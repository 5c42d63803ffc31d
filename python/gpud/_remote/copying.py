"""Runs `copy.deepcopy` where an object is, with one memo for all the proxies of one copy."""

from __future__ import annotations

import copy
from typing import Any


class Memo:
    """Not a dict, so that it stays behind a proxy."""

    def __init__(self) -> None:
        self.copies: dict[int, Any] = {}


def deepcopy(obj: object, memo: Memo | None) -> tuple[object, Memo]:
    memo = memo or Memo()
    return copy.deepcopy(obj, memo.copies), memo
