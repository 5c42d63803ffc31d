"""Defines `gpud.checkpoint` and `gpud.restore`: a whole learner in a file."""

from __future__ import annotations

import os
from typing import Any

from gpud._client import api, endings, launch, session
from gpud._client.options import Duration, Options, Size
from gpud._mirror.context import Context
from gpud._remote.proxy import LearnerProxy, Proxy
from gpud._snapshot import checkpoint_files
from gpud._system.errors import Error, InvalidRequest

Path = str | os.PathLike[str]


def checkpoint(learner: Proxy, path: Path, *, with_loss: bool = False) -> None:
    """Writes a learner to a file, whole or not at all. The learner goes on as it was.

    The file holds what a parking would, with the handles and the modules of yours that it uses. It
    is refused if it would lack threads, child processes or random state, unless `with_loss`.
    """
    own = api.target_of(learner, "checkpoint")[0]
    request = {"learner": own.id, "path": _full(path), "with_loss": bool(with_loss)}
    # A call first sends pending edits, which the file must include.
    own.call("root")
    try:
        session.current().ask("checkpoint", request=request)
    except Error:
        own.check_alive()
        raise


def restore(
    path: Path,
    *,
    name: str | None = None,
    device: object = None,
    gpus: int = 1,
    seed: int | None = None,
    keep: bool = False,
    replace: bool = False,
    memory: Size = None,
    exclusive: bool = False,
    queue_timeout: Duration = None,
    recover: Duration = None,
    any_libraries: bool = False,
) -> LearnerProxy:
    """Makes a new learner of a checkpoint, with the options of `gpud.learner`.

    It goes on with its own random numbers, unless `seed` gives it new ones. A file that other
    versions of its libraries wrote is refused, unless `any_libraries`.

    Like any pickle, the file runs code. Restore only one that you trust.
    """
    options = Options(name, device, gpus, seed, memory, exclusive, queue_timeout, recover)
    if keep and name is None:
        raise InvalidRequest("a kept learner needs a name", "add name=..., for gpud.attach to find")
    # Before it waits in the queue, or has a learner of the same name parked.
    facts = checkpoint_files.facts_of(full := _full(path), "learner")
    fields: dict[str, Any] = {
        "label": str(facts.get("label", "")),
        "restore": {"path": full, "any_libraries": bool(any_libraries)},
        "keep": bool(keep),
        "replace": bool(replace),
        "request_id": os.urandom(16).hex(),
    }
    own = launch.request_learner(Context(options.seeds or {}), options, fields)
    own.is_built = True
    launch.warn_of_logout(own)
    for id in own.facts["replacing"]:
        endings.tell_of_replaced(session.current().ask("info", id=id))
    try:
        proxy: LearnerProxy = own.root()
    except BaseException:
        # A notebook keeps the traceback, and so the learner. Its file has all that it has.
        own.destroy()
        raise
    if name is not None:
        api._named[name] = proxy
    return proxy


def _full(path: object) -> str:
    if not isinstance(path, str | bytes | os.PathLike):
        message = f"a checkpoint takes a path, and this is a {type(path).__name__}"
        raise InvalidRequest(message, 'give one such as "run.gpud"')
    return checkpoint_files.full_path(os.fsdecode(path))
