"""Keeps a result of a module's cached function one object with an argument or a global that is it.

The copy takes the result's place in the worker's cache, and is followed by its links from then on.
"""

from __future__ import annotations

import sys
import traceback
from typing import Any

from gpud._adapters import Recipe
from gpud._links.client_side import ClientSide, Sharing
from gpud._mirror import cached, holders, passed, variables
from gpud._mirror.cached import Key
from gpud._mirror.own_modules import OwnModule
from gpud._mirror.survey import survey
from gpud._mirror.variables import ABSENT, Edit
from gpud._pickling import caches, classes
from gpud._system.errors import Conflict


class PlacedResults:
    """For one worker."""

    def __init__(self, side: ClientSide) -> None:
        self._side = side
        #: The ids of the results that have been sent in this way. Their links keep them alive.
        self._placed: set[int] = set()

    def among(self, values: list[Any]) -> list[tuple[object, Recipe]]:
        """Those that are such results and that the worker lacks, each with what to pickle."""
        if self._side.sharing is Sharing.NONE or not (every := cached.all_caches()):
            return []
        new = {id(each): each for each in values if id(each) not in self._side.links.by_id}
        places: dict[int, list[tuple[Any, Key]]] = {}
        for cache in every:
            for key, result in _entries_with(cache, new):
                places.setdefault(id(result), []).append((cache.function, key))
        self._placed = self._placed - new.keys() | places.keys()
        return [(new[at], Recipe(_place, (new[at], each))) for at, each in places.items()]

    def is_linked(self, own: OwnModule, edit: Edit) -> bool:
        """Whether the links carry this change."""
        obj = own.module
        path = edit.path[:-1] if edit.how in ("set", "delete") else edit.path
        for step in path if self._placed else ():
            obj = variables.look_up(obj, (step,))
            if id(obj) in self._placed and id(obj) in self._side.links.by_id:
                return True
        return False


def _entries_with(cache: cached.Cache, values: dict[int, Any]) -> list[tuple[Key, Any]]:
    function = cache.function
    is_table = function.cache_info().currsize > cached.FEW
    if cache.births is None or (is_table and not any(map(cache.births.knows, values.values()))):
        return []
    if not (pairs := [each for each in caches.pairs_in(function) if id(each[1]) in values]):
        return []
    # If only the caller names the function, a plain copy spares the worker the import.
    frames = traceback.walk_stack(sys._getframe())
    running = {(each.f_code.co_filename, each.f_code.co_firstlineno) for each, _ in frames}
    is_named = survey.mentions.functions.get(function.__name__, set()) - running
    if not (is_named and classes.home_of(function, function.__qualname__)):
        return []
    found = cached.keyed(function, pairs)
    return [(key, entry[2]) for key, entry in found if not cached.has_stranger(key)]


def _place(value: object, places: list[tuple[Any, Key]]) -> object:
    """In a worker."""
    with passed.of_the_caller():
        for function, key in places:
            cache = cached.of(function)
            own = cache.results().get(key, ABSENT)
            if holders.holds_model(own) and holders.weights(own) != holders.weights(value):
                name = f"{function.__module__}.{function.__qualname__}{cached.text_of(key)}"
                raise Conflict(
                    f"you are sending your {name}, and the learner's differs from it",
                    f"write {name} in the function that you send, or send a copy.deepcopy of yours",
                )
            cache.put(key, value)
    return value
