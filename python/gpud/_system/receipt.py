"""Defines receipts, which say how much memory a destroy freed and whether that was verified."""

from __future__ import annotations

from dataclasses import MISSING, dataclass, fields
from typing import Any, Literal, TypeVar

from gpud._system import driver, grant, receipt_text
from gpud._system.units import format_bytes

T = TypeVar("T")

_PATIENCE_SECONDS = 5
#: The gpud kernel's notebook is a learner too.
PARKING_FREES_IT = "parking this notebook or learner frees it"


def from_json(cls: type[T], message: dict[str, Any], **given: object) -> T:
    """Builds a dataclass from the fields of the daemon's message that it has."""
    names = [field.name for field in fields(cls)]  # type: ignore[arg-type]
    return cls(**{name: given[name] if name in given else message[name] for name in names})


@dataclass(frozen=True, repr=False)
class _Figures:
    """The fields that `Receipt` describes, and that `DeviceReceipt` has too."""

    outcome: Literal["verified", "not freed", "unknown"]
    reason: str | None
    freed_bytes: int | None
    residual_bytes: int | None
    processes: int | None
    seconds: float

    @property
    def verified(self) -> bool:
        """Whether the processes have exited and the device agrees that their memory is back."""
        return self.outcome == "verified"


@dataclass(frozen=True, repr=False)
class DeviceReceipt(_Figures):
    """What a destroy or a parking has freed on one device.

    Attributes:
        device: `"cpu"`, or `"cuda:N"` as the learner's creator numbers it.
        id: `"cpu"`, or the GPU's UUID.
        outcome, reason, freed_bytes, residual_bytes, processes, seconds: As in a `Receipt`.
    """

    device: str
    id: str

    def __repr__(self) -> str:
        return receipt_text.sentence(vars(self), [self.device])


@dataclass(frozen=True, repr=False)
class Receipt(_Figures):
    """What a destroy or a parking has freed, over all of a learner's devices.

    A figure that is unknown is None.

    Attributes:
        outcome: `"verified"` if the processes have exited and the device agrees that their memory
            is back, `"not freed"` if it does not, or `"unknown"` if the driver withholds the
            figures.
        reason: Why the outcome is not verified, or why a figure is missing.
        freed_bytes, residual_bytes: The memory that came back, and that which did not.
        processes: How many processes ended.
        seconds: How long it took.
        devices: A `DeviceReceipt` for each device.
        own_bytes: What a CUDA context of your own process held, which no destroy can free. It is 0
            if there was none. `gpud.hide_gpus` prevents one.
        own_hint: What would free `own_bytes`.
        snapshot_bytes: After a parking, the size of the snapshot.
        is_on_disk: Whether the snapshot had left host memory for the disk by then.
        kept: After the destroy of an ordinary object, a sentence for each part that was kept, and
            why.
    """

    devices: tuple[DeviceReceipt, ...]
    own_bytes: int | None = 0
    snapshot_bytes: int | None = None
    kept: tuple[str, ...] = ()
    own_hint: str = "restart it, and call gpud.hide_gpus() before anything uses the GPU"
    is_on_disk: bool = False

    def __repr__(self) -> str:
        text = receipt_text.sentence(vars(self), [each.device for each in self.devices])
        text = "; ".join((text, *self.kept))
        if self.own_bytes == 0:
            return text
        size = "an unknown amount" if self.own_bytes is None else format_bytes(self.own_bytes)
        return (
            f"{text}; but this process still holds {size} in a CUDA context of its own: "
            f"{self.own_hint}"
        )

    def _repr_html_(self) -> str:
        is_partial = self.verified and self.own_bytes != 0
        return receipt_text.as_html(repr(self), None if is_partial else self.outcome)


def parse_receipt(message: dict[str, Any]) -> Receipt:
    devices = tuple(from_json(DeviceReceipt, each) for each in message["devices"])
    defaults = {each.name: each.default for each in fields(Receipt) if each.default is not MISSING}
    return from_json(Receipt, defaults | message, devices=devices)


def context_bytes() -> int | None:
    """What this process's own CUDA context holds."""
    return driver.ask_nvml(driver.Nvml.held_bytes, _PATIENCE_SECONDS) if driver.has_context() else 0


def own_receipt(message: dict[str, Any]) -> Receipt:
    """Parses a receipt and adds this process's own GPU memory, cached for a second destroy."""
    if "own_bytes" not in message:
        message["own_bytes"] = context_bytes()
        if grant.is_in_a_learner():
            message["own_hint"] = PARKING_FREES_IT
    return parse_receipt(message)
