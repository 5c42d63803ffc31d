"""Pickles what a call has changed, for the client."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from gpud._adapters import Recipe
from gpud._links import absent, kinds, messages
from gpud._links.link import DATA, GLOBAL, LIBRARYS, MODEL, Link
from gpud._links.messages import Later, NewLinks, References, WriteBack
from gpud._links.table import Difference, Links
from gpud._links.walk import Walk
from gpud._pickling.functions import copies_by_function
from gpud._pickling.pickling import Pickler
from gpud._remote.objects import Objects
from gpud._wire.payload import Payload


class Found(NamedTuple):
    differences: list[Difference]
    pulled: list[Difference]
    globals: dict[str, Any]
    members: list[tuple[Any, Any, Any]]


def pickle_write_back(
    found: Found,
    links: Links,
    first: int,
    make_pickler: Callable[[], Pickler],
    objects: Objects,
    copies_models: bool,
    is_last: bool,
) -> tuple[Payload, list[Link]]:
    """The payload, and the links that it makes, which are numbered down from `first`."""
    proxied: dict[int, tuple[object, Recipe]] = {}
    new: list[Link] = []
    missing: list[str] = []

    def stand_in(obj: object) -> object:
        if id(obj) not in proxied:
            if objects.is_root(obj) and type(obj) not in kinds.CONTAINERS:
                return Recipe(absent.for_the_learner, (type(obj).__name__,))
            if not (objects.holds(obj) or (not copies_models and kinds.is_model(obj))):
                return None
            proxied[id(obj)] = obj, Recipe(*objects.reference(obj))
        return proxied[id(obj)][1]

    references = References(links, None if is_last else stand_in)

    def pickle(value: Callable[[Pickler], object]) -> Pickler:
        proxied.clear()
        references.install(pickler := make_pickler())
        pickler.copies_locks = True
        pickler.pickle(value(messages.weakly(pickler)))
        return pickler

    def why_not(value: object) -> object:
        try:
            pickle(lambda _: value)
        except MemoryError:
            raise
        except Exception as error:
            return str(error) or repr(error)
        return None

    def new_links(pickler: Pickler) -> NewLinks:
        if not is_last:
            functions = copies_by_function(pickler)
            walk = Walk(links, pickler.memo.copy(), functions, proxied)
            for each in (*differences, *found.pulled):
                walk.add(each.change.values(), each.link.role & (MODEL | LIBRARYS | GLOBAL))
            walk.add([*variables.values(), *(each[2] for each in members)], DATA)
            walk.finish()
            new[:] = walk.found.values()
        return NewLinks.of(new, first, -1)

    def message(pickler: Pickler) -> WriteBack:
        changes, pulled = (
            [references.whole(d.change) for d in some] for some in (differences, whole)
        )
        tail: Any = Later(lambda: new_links(pickler))
        return WriteBack(changes, pulled, variables, members, tail, missing, refused)

    differences = [messages.without_transient(each, make_pickler) for each in found.differences]
    whole = [messages.without_transient(each, make_pickler) for each in found.pulled]
    variables, members = found.globals, found.members
    refused, links.refused = list(links.refused), set()
    try:
        pickler = pickle(message)
    except MemoryError:
        raise
    except Exception:
        differences, whole = (
            [d._replace(change=messages.without_unsendable(d, why_not)) for d in some]
            for some in (differences, whole)
        )
        for some in (differences, whole):
            for at, each in enumerate(some):
                content = each.change.content
                if content is not None and (why := why_not(references.whole(each.change).content)):
                    missing.append(f"a {type(content).__name__} cannot be sent: {why}")
                    some[at] = each._replace(change=each.change._replace(content=None))
        variables = {
            name: absent.for_unsendable(value, why, name) if (why := why_not(value)) else value
            for name, value in variables.items()
        }
        members = [each for each in members if not why_not(each[2])]
        pickler = pickle(message)
    payload = pickler.parts.pack()
    objects.hold(obj for obj, _ in proxied.values())
    links.pin_tables([*new, *(each.link for each in differences)])
    return payload, new
