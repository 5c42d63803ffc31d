"""Carries the configuration of libraries that keep it behind functions of their own."""

from __future__ import annotations

import copy
import operator
import sys
import warnings
from typing import Any

from gpud._adapters import Adapter
from gpud._adapters.standard import STANDARD

_VALUE = operator.attrgetter("value")


class _Config(Adapter):
    """`settings` is the same object while nothing changes, so the caller need not compare."""

    _seen: object = None
    _settings: dict[str, Any]

    def settings(self) -> dict[str, Any]:
        if (now := self._state(sys.modules[self.module])) != self._seen:
            self._seen, self._settings = self._copy(now), self._read(sys.modules[self.module])
        return self._settings

    def _state(self, library: Any) -> Any:
        """Cheap to compare, and different after a change."""
        return self._read(library)

    def _copy(self, state: Any) -> Any:
        return copy.copy(state)

    def _read(self, library: Any) -> dict[str, Any]:
        raise NotImplementedError


class Jax(_Config):
    module = "jax"

    def _state(self, library: Any) -> Any:
        holders = getattr(library.config, "_value_holders", None)
        return library.config.values if holders is None else list(map(_VALUE, holders.values()))

    def _read(self, library: Any) -> dict[str, Any]:
        # Each process chooses its own devices: a client may well keep to the CPU.
        own = "platform", "visible_devices", "default_device", "backend"
        return {k: v for k, v in library.config.values.items() if not any(w in k for w in own)}

    def apply_settings(self, changed: dict[str, Any]) -> None:
        config = sys.modules[self.module].config
        for name, value in config.values.items():
            if changed.get(name, value) != value:
                config.update(name, changed[name])


class Sklearn(_Config):
    module = "sklearn"

    def _read(self, library: Any) -> dict[str, Any]:
        return dict(library.get_config())

    def apply_settings(self, changed: dict[str, Any]) -> None:
        sys.modules[self.module].set_config(**changed)


class Pandas(_Config):
    module = "pandas"

    def _state(self, library: Any) -> Any:
        return library._config.config._global_config

    def _copy(self, state: Any) -> Any:
        return {k: self._copy(v) for k, v in state.items()} if type(state) is dict else state

    def _read(self, library: Any) -> dict[str, Any]:
        # `get_option` would warn of each option that is deprecated.
        pending, found = [("", self._state(library))], {}
        for prefix, options in pending:
            for name, value in options.items():
                if type(value) is dict:
                    pending.append((f"{prefix}{name}.", value))
                else:
                    found[prefix + name] = value
        return found

    def apply_settings(self, changed: dict[str, Any]) -> None:
        for name, value in self.settings().items():
            if changed.get(name, value) != value:
                # Whoever set a deprecated option has been warned already.
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    sys.modules[self.module].set_option(name, changed[name])


class Printing(_Config):
    #: numpy's own name stands for its adapter's settings.
    module = "numpy.lib"

    def _state(self, library: Any) -> Any:
        # numpy 2.1 and later keep the options here, and `get_printoptions` would copy them.
        home = sys.modules.get("numpy._core.printoptions")
        return self._read(library) if home is None else home.format_options.get()

    def _read(self, library: Any) -> dict[str, Any]:
        return dict(sys.modules["numpy"].get_printoptions())

    def apply_settings(self, changed: dict[str, Any]) -> None:
        # An option that is left out may be reset.
        sys.modules["numpy"].set_printoptions(**self.settings() | changed)


class Decimal(_Config):
    module = "decimal"
    _NAMES = "prec", "rounding", "Emin", "Emax", "capitals", "clamp"
    _values = operator.attrgetter(*_NAMES)

    def _state(self, library: Any) -> Any:
        return Decimal._values(library.getcontext())

    def _read(self, library: Any) -> dict[str, Any]:
        context = library.getcontext()
        return {name: getattr(context, name) for name in self._NAMES}

    def apply_settings(self, changed: dict[str, Any]) -> None:
        for name, value in changed.items():
            setattr(sys.modules[self.module].getcontext(), name, value)


CONFIGS: dict[str, Adapter] = {
    each.module: each for each in (Jax(), Sklearn(), Pandas(), Printing(), Decimal(), STANDARD)
}
