"""In a client: keeps a proxy wherever a learner has put a model, as with `if _model is None`.

So the client's own use reaches that model, and emptying the place is a change like any other.

| A worker that | Finds there |
|---|---|
| has made that model, or one with the same weights | Its own |
| has assigned one outright, as with `model = Net()` | Its own |
| has none, while a model made at first use is untrained | What was there, so it makes its own |
| is any other | A placeholder that raises |

A worker that makes one at first use with other weights gets `Conflict`. One that assigns outright,
or in spite of the placeholder, means to replace the model, and the proxy is then for that one. When
the last learner that has one ends, the place is as it was. `made_models` is the learner's part.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from gpud._adapters import Recipe
from gpud._links import client_side
from gpud._links.absent import Absent
from gpud._links.client_side import ClientSide, Sharing
from gpud._links.link import MISSING
from gpud._mirror import first_use, holders, made_models, packed_edits, variables
from gpud._mirror.made_models import Made
from gpud._mirror.packed_edits import Unsent
from gpud._mirror.places import Place, leads_to
from gpud._mirror.sights import Sight
from gpud._mirror.variables import ABSENT, Edit, Path
from gpud._remote import weak_proxies
from gpud._remote.proxy import Lease
from gpud._system.errors import Conflict, Error, LearnerDestroyed, warn


class Copy:
    """One learner's model for a place."""

    def __init__(self, made: Made, side: ClientSide) -> None:
        state = made.proxy._gpud_state
        self.learner, self.side = weakref.ref(state.peer), weakref.ref(side)
        self.id, self.title = state.peer.id, state.peer.title
        self.lease, self.type_name = state.lease, state.type_name
        self.proxy_class = weak_proxies.class_like(made.proxy)
        self.token, self.weights, self.is_trained = made.token, made.weights, made.is_trained
        edits = (packed_edits.load(made.place.owner, each) for each in made.along)
        self.along = {each.path: each.value for each in edits if type(each.value) is not Unsent}
        tested, place = first_use.tested_first(made.place), made.place
        #: Whether local code would have made it whatever was in the place.
        self.is_outright = not tested
        #: Whether its code makes one if it finds none. In a module, a flag's test counts too.
        self.fills_a_gap = bool(tested) if place.kind == "module" else place.path[-1] in tested
        #: The values of the others that decide whether one is made.
        self.flags = {at: each for at, each in self.along.items() if at[-1] in tested}
        if place.kind != "module":
            self.flags = {(n,): place.beside((n,)).get() for n in tested - {place.path[-1]}}

    def is_another_choice(self, other: Copy) -> bool:
        """As with `if _name != name: _model, _name = load(name), name`, for two names."""
        pairs = ((each, other.flags.get(at, each)) for at, each in self.flags.items())
        return any(variables.is_plain(a) and not variables.is_same(a, b) for a, b in pairs)

    def is_like(self, other: Copy) -> bool:
        is_trained = self.is_trained or other.is_trained
        return self.token == other.token or (not is_trained and self.weights == other.weights)


class Claim:
    """The models for one place, of which the first counts. It is its proxies' `State`."""

    def __init__(self, place: Place, copies: list[Copy], before: dict[Path, Any]) -> None:
        self.place, self.copies = place, copies
        #: What was in the place, and in those of the values that were assigned along with it.
        self.before = before
        #: The workers that have been sent a placeholder.
        self.refused: weakref.WeakSet[ClientSide] = weakref.WeakSet()
        self.type_name, self.methods = copies[0].type_name, set[str]()
        self._shown: dict[Path, Any] = {}

    @property
    def peer(self) -> Any:
        if not self.copies or (learner := self.copies[0].learner()) is None:
            raise self._ended()
        return learner

    learner = peer

    @property
    def lease(self) -> Lease:
        if not self.copies:
            raise self._ended()
        lease: Lease = self.copies[0].lease
        return lease

    @property
    def key(self) -> int:
        return self.lease.key

    def _ended(self) -> Error:
        return LearnerDestroyed(
            f"this {self.type_name} has ended with the learner that made it for {self.place.name}",
            f"to keep it, call gpud.fetch({self.place.name}) while that learner lives",
        )

    @property
    def stands(self) -> bool:
        return weak_proxies.is_one(now := self.place.get()) and now._gpud_state is self

    def show(self) -> None:
        """Puts a new proxy in the place, so that each worker is told anew what it has there."""
        along = self.copies[0].along if self.copies else {}
        for path, value in self._shown.items():
            if path not in along and variables.is_same(self.place.beside(path).get(), value):
                self.place.beside(path).put(self.before[path])
        if along is not self._shown:
            for path, value in along.items():
                self.before.setdefault(path, self.place.beside(path).get())
                self.place.beside(path).put(value)
        self._shown = along
        if not self.copies:
            return self.place.put(self.before[self.place.path])
        self.type_name, self.methods = self.copies[0].type_name, set()
        object.__setattr__(proxy := self.copies[0].proxy_class(), "_gpud_state", self)
        self.place.put(proxy)

    def along(self) -> dict[Path, Any]:
        """The values that were assigned along with the model, and that are still there."""
        shown = self._shown.items()
        return {at: e for at, e in shown if variables.is_same(self.place.beside(at).get(), e)}

    def copy_in(self, side: ClientSide) -> Copy | None:
        return next((each for each in self.copies if each.id == side.learner), None)

    def compare(self, weights: object, side: ClientSide) -> Error | None:
        """For the model that an isolated call has made."""
        first = self.copies[0]
        is_alike = not first.is_trained and weights == first.weights
        is_meant = first.is_outright or side in self.refused
        return None if is_alike or is_meant else self.conflict("this call")

    # What workers are sent.

    def as_value(self) -> Recipe:
        """For a proxy that is sent from anywhere but its place, as an argument is."""
        tokens = [each.token for each in self.copies if each.is_like(self.copies[0])]
        name = self.place.name
        why = f"{name} is a model that another learner has made", f"send gpud.fetch({name}) instead"
        return Recipe(made_models.find, (tokens, Absent(*why)))

    def as_member(self, owner: Any, name: str, side: ClientSide) -> object:
        """MISSING for an attribute that the worker is to lack."""
        place = self.place
        is_here = place.kind == "global" if owner is None else place.root() is owner
        if not (is_here and place.path == (name,) and self.copies):
            return self.as_value()
        found = self.for_worker(side)[place.path]
        return MISSING if found is ABSENT else found

    def for_worker(self, side: ClientSide) -> dict[Path, Any]:
        """What it is to have in the place, and in those beside it."""
        first, own, path = self.copies[0], self.copy_in(side), self.place.path
        if own is not None and (own.is_outright or own.is_like(first)):
            along = own.along if side in self.refused else {}
            self.refused.discard(side)
            # A learner that has gone back to a snapshot may not have it any more.
            load = made_models.keep if own.is_outright and own is not first else made_models.find
            return along | {path: Recipe(load, ([own.token], self._empty(), self.place))}
        if own is None and first.fills_a_gap and not first.is_trained:
            self.refused.discard(side)
            empty = {at: self.before[at] for at in (*self.along(), path)}
            return empty | (self._for_a_task() if side.sharing is Sharing.NONE else {})
        self.refused.add(side)
        what = "made" if own is None else "made with other weights"
        what = "trained" if first.is_trained else what
        subject = f"{self.place.name} {'is' if first.weights else 'belongs with'} a model"
        why = f"{subject} that {first.title} has {what}, and it is not here"
        return self.along() | {path: Absent(why, self.hint())}

    def _for_a_task(self) -> dict[Path, Any]:
        first, empty = self.copies[0], self.before[self.place.path]
        if (
            first.is_outright
            or not first.weights
            or (empty is ABSENT and self.place.kind == "class")
        ):
            return {}
        empty = packed_edits.Nothing if empty is ABSENT else empty
        why = self._difference("this task"), self.hint()
        return {
            self.place.path: Recipe(made_models.expect, (self.place, first.weights, why, empty))
        }

    def _empty(self) -> object:
        if variables.is_plain(before := self.before[self.place.path]):
            return before
        if before is ABSENT and self.place.kind == "module":
            return packed_edits.Nothing
        return Absent(f"{self.place.name} is not in the learner's snapshot", self.hint())

    def hint(self) -> str:
        name, before = self.place.name, self.before[self.place.path]
        own = "For a model in each learner, keep it in the learner's own object"
        if not self.copies[0].weights:
            return f"destroy {self.copies[0].title} first. {own}"
        reset = f"`{name} = {before!r}`" if variables.is_plain(before) else "its earlier value"
        reset = f"`del {name}`" if before is ABSENT else reset
        shared = f"`{name} = gpud.fetch({name})` gives every worker that model"
        return f"{shared}, and {reset} starts afresh. {own}"

    def conflict(self, maker: str) -> Error:
        return Conflict(self._difference(maker), self.hint())

    def _difference(self, maker: str) -> str:
        return (
            f"{maker} has made a model for {self.place.name}, where local code would have found "
            f"that of {self.copies[0].title}, and the two differ"
        )


#: Each lasts as long as its proxies do.
_claims: weakref.WeakSet[Claim] = weakref.WeakSet()


def _standing() -> list[Claim]:
    return [each for each in list(_claims) if each.copies and each.stands]


def take(made: Made, side: ClientSide, title: str) -> Error | None:
    """Acts on what a worker has said of one of its models."""
    place, now = made.place, made.place.get()
    claim = next((each for each in _standing() if each.place == place), None)
    if made.proxy is None and made.weights is not None:
        return claim.compare(made.weights, side) if claim else None
    if holders.holds_model(now):
        if made.proxy is None:
            warn_of_own(title, place.name)
        elif made.is_trained or holders.summary(now) != made.weights:
            return _both_have_made(place.name)
        return None
    if made.proxy is None:
        failure = _note_training(made.token)
    else:
        failure = _add(Copy(made, side), claim, place, side)
    if weak_proxies.is_one(now := place.get()) and failure is None:
        _note_as_sent(place, now, side)
    return failure


def _add(copy: Copy, claim: Claim | None, place: Place, side: ClientSide) -> Error | None:
    side.on_end = functools.partial(_end, copy.side)
    if claim and (own := claim.copy_in(side)) and side not in claim.refused:
        # What it has assigned again with the same value has shown no change.
        copy.along = own.along | copy.along
    elif claim and side in claim.refused:
        copy.along = claim.along() | copy.along
    if claim and not _replaces(copy, claim, side):
        claim.copies.append(copy)
        if copy.is_outright or copy.is_like(claim.copies[0]):
            return None
        claim.show()
        return claim.conflict(copy.title)
    # An untrained model that was made at first use can be made again.
    others = [each for each in claim.copies if each.id != copy.id] if claim else []
    kept = [each for each in others if each.is_trained or each.is_outright]
    before = dict(claim.before) if claim else {place.path: place.get()}
    _claims.add(new := Claim(place, [copy, *kept], before))
    new._shown = claim._shown if claim else {}
    new.show()
    if copy.is_trained:
        _warn_of_training(new)
    return None


def _replaces(copy: Copy, claim: Claim, side: ClientSide) -> bool:
    """Whether local code would have put this model in the place of the claim's."""
    first, own = claim.copies[0], claim.copy_in(side)
    if any(each.token == copy.token for each in claim.copies):
        return False
    is_chosen = copy.is_another_choice(first)
    if is_chosen and claim.place.kind == "module":
        # Each worker has its own flags there, so each can keep its model.
        copy.is_outright = first.is_outright = True
    return is_chosen or not copy.fills_a_gap or own is not None or side in claim.refused


def _note_training(token: bytes) -> Error | None:
    for claim in list(_claims):
        if own := [each for each in claim.copies if each.token == token and not each.is_trained]:
            is_the_model = own[0].is_like(claim.copies[0])
            for each in own:
                each.is_trained = True
            if own[0].is_outright and own[0].token != claim.copies[0].token:
                continue
            if not is_the_model:
                return claim.conflict(own[0].title) if claim.stands else None
            claim.copies.sort(key=lambda each: each.token != token)
            if claim.stands:
                claim.show()
                _warn_of_training(claim)
    return None


def _warn_of_training(claim: Claim) -> None:
    if (first := claim.copies[0]).weights:
        warn(
            f"{first.title} has changed the model {claim.place.name}, which ends with that "
            f"learner; gpud.fetch({claim.place.name}) copies it here"
        )


def warn_of_own(title: str, name: str) -> None:
    warn(
        f"{title} has changed the model {name}, which is its own from now on, and yours stays "
        "as it was; read it from the learner, as with gpud.apply and gpud.fetch"
    )


def _note_as_sent(place: Place, proxy: object, side: ClientSide) -> None:
    """So that emptying the place shows as a change. `returned` does the same for a module."""
    if place.kind == "global":
        side.globals.note({place.name: proxy})
    elif place.kind == "class":
        side.members.assign(place.root(), place.path[0], proxy)


def _both_have_made(name: str) -> Error:
    return Conflict(
        f"the learner and you have each made a model for {name}, and the two differ",
        f"`{name} = copy.deepcopy({name})` gives the learner yours. To use the learner's, "
        "leave yours unmade until the call has returned",
    )


def _end(side: weakref.ref[ClientSide]) -> None:
    """For a learner that has ended, or that this process has let go of."""
    for claim in list(_claims):
        left = [each for each in claim.copies if each.side() not in (side(), None)]
        if left != claim.copies:
            is_the_same = left[:1] == claim.copies[:1]
            claim.copies = left
            if claim.stands and not is_the_same:
                claim.show()


def guard(side: ClientSide) -> Callable[[], Error | None]:
    """Call it before making a worker's changes here, and its result afterwards.

    That puts back each proxy that they have replaced only because the worker did not have it.
    """
    others = [each for each in _standing() if not each.copy_in(side)] if _claims else []
    return functools.partial(_put_back, side, [(e, e.place.get(), e.along()) for e in others])


def _put_back(side: ClientSide, noted: list[tuple[Claim, Any, dict[Path, Any]]]) -> Error | None:
    failure = None
    for claim, proxy, along in noted:
        if (now := claim.place.get()) is proxy or not claim.copies:
            continue
        is_empty = now is ABSENT or variables.is_same(now, claim.before[claim.place.path])
        if type(now) is not Absent:
            if side in claim.refused or not (is_empty or holders.holds_model(now)):
                continue
            if not is_empty:
                failure = claim.compare(holders.summary(now), side) or failure
        for path, value in (*along.items(), (claim.place.path, proxy)):
            claim.place.beside(path).put(value)
    return failure


client_side.guard = guard


def as_sent(module: str, edits: Iterable[Edit], told: Sight, side: ClientSide) -> Iterator[Edit]:
    """The edits to a module, with what this worker is to have in place of each proxy."""
    claims = [each for each in _standing() if each.place[:2] == ("module", module)]
    hidden = {path for each in claims for path in (each.place.path, *each.along())}
    for edit in edits:
        is_hidden = edit.how == "set" and edit.path in hidden
        if not is_hidden:
            yield edit
        for claim in claims if edit.how in ("set", "fill") else ():
            if leads_to(edit.path, claim.place.path):
                for path, value in claim.for_worker(side).items():
                    had = told.at(path)
                    if not (is_hidden and variables.is_same(had.obj if had else ABSENT, value)):
                        yield Edit(path, "delete") if value is ABSENT else Edit(path, "set", value)
