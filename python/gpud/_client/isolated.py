"""Defines `gpud.isolated`, which runs each call of a function in a fresh worker."""

from __future__ import annotations

import functools
import importlib
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any, Generic, ParamSpec, TypeVar, overload

from gpud._client.executor import Executor, sweep
from gpud._client.launch import Launch
from gpud._client.options import Duration, Options, Size
from gpud._client.request import label_of
from gpud._links.client_side import Sharing
from gpud._system.errors import InvalidRequest
from gpud._system.receipt import Receipt

P = ParamSpec("P")
R = TypeVar("R")


class Isolated(Generic[P, R]):
    """A function made by `gpud.isolated`.

    Attributes:
        last_receipt: The receipt of the call that finished last. One that says "not freed" also
            warns.
    """

    __wrapped__: Callable[P, R]
    last_receipt: Receipt | None = None
    _sharing = Sharing.ONCE

    def __init__(self, function: Callable[P, R], options: Options) -> None:
        functools.update_wrapper(self, function, updated=())
        self._options = options

    def __call__(self, /, *args: Any, **kwargs: Any) -> R:
        message = "run", self._gpud_plain_, args, kwargs
        launch = Launch(self._options, label_of(self), *message, sharing=self._sharing)
        try:
            result: R = launch.run_once()
        finally:
            self.last_receipt = launch.receipt or self.last_receipt
        return result

    def map(
        self, items: Iterable[Any], *, max_workers: int | None = None, progress: bool = True
    ) -> list[R]:
        """Calls the function with each item, each time in a fresh worker.

            scores = fold.map(range(5))

        Each trial is pickled when its turn comes, so it sees what earlier trials have changed. It
        gets seeds drawn from your generators. The first failure or a Ctrl-C ends the sweep, and
        destroys the other trials.

        Args:
            items: One argument for each trial.
            max_workers: How many trials run at once, as for `gpud.Executor`.
            progress: Whether to show a progress bar.

        Returns:
            The results, in order.
        """
        return sweep(Executor(max_workers, **self._options.given), self, items, progress)

    @property
    def _gpud_plain_(self) -> Any:
        """What to send so that the worker gets the function itself."""
        return _Unwrapped(self) if self._is_importable() else self.__wrapped__

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., R]:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._is_importable():
            return _look_up, self._address()
        # The function may refer to this object, so it goes in the state, which is loaded later.
        return object.__new__, (Isolated,), {**vars(self), "last_receipt": None}

    def __repr__(self) -> str:
        return f"<gpud isolated function {label_of(self.__wrapped__)}>"

    def _address(self) -> tuple[str, str]:
        return self.__module__, getattr(self, "__qualname__", "")

    def _is_importable(self) -> bool:
        module, name = self._address()
        try:
            return module != "__main__" and module in sys.modules and _look_up(module, name) is self
        except AttributeError:
            return False


class _Unwrapped:
    """Pickles as a decorated module-level function, which cannot be found under its own name."""

    def __init__(self, isolated: Isolated[..., Any]) -> None:
        self._isolated = isolated

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._isolated, "__wrapped__")


def _look_up(module: str, name: str) -> Any:
    return functools.reduce(getattr, name.split("."), importlib.import_module(module))


@overload
def isolated(
    function: Callable[P, R],
    /,
    *,
    name: str | None = None,
    device: object = None,
    gpus: int = 1,
    seed: int | None = None,
    memory: Size = None,
    exclusive: bool = False,
    queue_timeout: Duration = None,
) -> Isolated[P, R]: ...
@overload
def isolated(
    *,
    name: str | None = None,
    device: object = None,
    gpus: int = 1,
    seed: int | None = None,
    memory: Size = None,
    exclusive: bool = False,
    queue_timeout: Duration = None,
) -> Callable[[Callable[P, R]], Isolated[P, R]]: ...
def isolated(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    device: object = None,
    gpus: int = 1,
    seed: int | None = None,
    memory: Size = None,
    exclusive: bool = False,
    queue_timeout: Duration = None,
) -> Any:
    """Makes each call of a function run in a fresh worker, which ends before the call returns.

        @gpud.isolated(memory="8GiB")  # or a bare @gpud.isolated
        def fold(i):
            return train_and_score(i)

        score = fold(0)

    The result is a copy, with every tensor on the CPU. An object in it runs its `__del__` in your
    process, so a `TemporaryDirectory` is removed there, and a file in it is opened again. All that
    the call changes in your arguments, globals and modules comes back, models included. A second
    Ctrl-C destroys the worker.

    Calls may run side by side from threads. If they draw from a random generator in a global
    variable, each gets a stream of its own, and your generator stays as it was. Their appends, and
    their writes to different keys or elements, all arrive. If two change the same value, `Conflict`
    is raised. That includes a gradient, and the state of a model or of a library's object. But
    both may make the same setting, such as `model.eval().half()`, or fill a cache alike.

    Args:
        function: The function to isolate.
        name: What its workers are called. Calls never replace each other.
        device, gpus, seed, memory, exclusive, queue_timeout: As for `gpud.learner`.

    Returns:
        An `Isolated`. A call of it raises what `gpud.learner` and the function would.
    """
    options = Options(name, device, gpus, seed, memory, exclusive, queue_timeout)
    if function is None:
        return lambda function: Isolated(function, options)
    if not callable(function):
        hint = f"options go by keyword: @gpud.isolated(device={function!r})"
        raise InvalidRequest(f"gpud.isolated takes a function, not {function!r}", hint)
    return Isolated(function, options)
