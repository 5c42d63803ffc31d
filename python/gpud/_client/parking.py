"""Parks a learner from the client, notices when it has been parked, and brings it back."""

from __future__ import annotations

import contextlib
import functools
import pickle
import sys
from typing import TYPE_CHECKING, Any

from gpud._client import idle_output, session
from gpud._client.connection import HungUp, OtherRelease
from gpud._system.errors import DaemonError, Error, WorkerDied, without_hint
from gpud._system.receipt import Receipt, own_receipt
from gpud._wire import greeting

if TYPE_CHECKING:
    from gpud._client.learner import Learner

#: How many times in a row to try reconnecting, unless the learner is parked again in between.
_ATTEMPTS = 5


class Parked(Exception):
    """The learner is parked, and the call asked not to wake it."""


class Parking:
    """What one client knows of its learner's parkings."""

    def __init__(self, facts: dict[str, Any], is_connected: bool) -> None:
        #: How many times the learner had been parked when this client's worker started.
        self.seen: int = facts["parkings"]
        if self.seen and not is_connected:
            self.seen -= 1
        #: The number of the parking that this client asked for. Waking from it prints no message.
        self.own: int | None = None

    def park(self, learner: Learner, device: str | None, with_loss: bool = False) -> Receipt:
        # A call first sends pending edits and proxy releases, which the snapshot must include.
        with contextlib.suppress(Parked):
            learner.load(learner.call_unloaded("root", wake=False))
        learner.recovery.check(learner)
        before, self.own = self.own, learner.facts["parkings"] + 1
        try:
            learner.ask("park", device=device, with_loss=with_loss)
        except BaseException as error:
            self.own = before
            if isinstance(error, Error):
                learner.check_alive()
            raise
        if learner.has_ended:
            raise learner.why_ended()
        self.own = learner.facts["parkings"]
        idle_output.show(learner.connection, most=4096)
        parking = learner.facts["parking"]
        parking["receipt"]["snapshot_bytes"] = parking["snapshot_bytes"]
        parking["receipt"]["is_on_disk"] = (learner.facts.get("disk") or {}).get("offloaded", False)
        return own_receipt(parking["receipt"])

    def wake(self, learner: Learner, wanted: bool = True) -> None:
        """Reconnects after its worker has hung up, or raises why not. The caller holds the lock."""
        failures = 0
        while failures < _ATTEMPTS:
            learner.recovery.check_reach(learner)
            parkings = learner.facts["parkings"]
            if not learner.connection.is_open and learner.facts["parkings"] <= self.seen:
                learner.ask("wait", parkings=self.seen)
            if learner.has_ended:
                raise learner.why_ended()
            if wanted:
                learner.recovery.check(learner)
            if not wanted and not learner.connection.is_open:
                raise Parked
            if is_fresh := not learner.connection.is_open:
                self._resume(learner)
            try:
                learner.connection.await_welcome()
                return learner.recovery.check_reach(learner)
            except HungUp:
                pass
            except OtherRelease:
                self._upgrade(learner, is_fresh)
            # If someone parked the learner again meanwhile, the attempt does not count as failed.
            failures = failures + 1 if learner.facts["parkings"] == parkings else 0
        raise DaemonError(f"{learner.title} came back, but cannot be reached", "try again")

    def await_crash(self, learner: Learner, cause: BaseException) -> None:
        """Raises once a worker whose CUDA context this error has ruined has been given up."""
        learner.ask("wait", parkings=self.seen)
        try:
            learner.recovery.check(learner)
        except WorkerDied as crash:
            raise crash from cause

    def _upgrade(self, learner: Learner, is_fresh: bool) -> None:
        """Parks a learner whose worker runs another release, so it resumes on the installed one."""
        if is_fresh:
            # A fresh worker runs the installed release, so this process is out of date. Raise that.
            pickle.loads(greeting.refusal())
        park = functools.partial(
            learner.ask, "park", reason="its worker ran another release of gpud", lossless=True
        )
        try:
            try:
                park()
            except Error:
                # See `_parking.handover.take_over`.
                park()
        except Error as error:
            learner.check_alive()
            message = f"{learner.title} runs another release of gpud, and cannot move to this one"
            hint = "it is as it was; to reach it, install the release that made it"
            if error.reason != "not picklable":
                hint = f"{error.hint}. Until then {hint}"
            raise DaemonError(f"{message}: {without_hint(error)}", hint) from None
        learner.connection.close()

    def _resume(self, learner: Learner) -> None:
        try:
            with session.current().exchange("resume", id=learner.id) as (facts, fds):
                if not learner.has_ended:
                    learner.facts = facts
        except DaemonError as error:
            learner.check_alive()
            learner.recovery.hear_refusal(learner, error)
            raise
        # Another client may have brought it back from a crash that this one has yet to hear of.
        learner.recovery.check(learner)
        if not fds:
            return
        # The leases are held until they have been counted, or a release could overtake the count.
        leases = learner.leases()
        learner.connection.reconnect(fds[0].into_socket(), leases)
        self.seen = facts["parkings"]
        idle_output.watch(learner.connection)
        if self.seen != self.own and not learner.recovery.is_ahead:
            devices = names_of_devices(facts)
            why = facts["parking"]["message"]
            print(f"gpud: {learner.title} is back on {devices}; {why}", file=sys.stderr)


def names_of_devices(facts: dict[str, Any]) -> str:
    """A learner that claims its GPU on demand may have none."""
    return ", ".join(device["name"] for device in facts["devices"]) or "no GPU yet"
