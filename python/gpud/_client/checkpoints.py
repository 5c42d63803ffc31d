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
    """Writes a whole learner to a file. The learner goes on as it was.

        gpud.checkpoint(learn, "run.gpud")

    It waits for the running call, and brings a parked learner back first. The snapshot is loaded on
    trial, and the file takes its path only once it is whole and on the disk. So after an error, a
    kill or a full disk, an older file at that path is intact.

    The file holds what `gpud.park` would keep, except objects that only a proxy reaches. It also
    holds the values of handles, weights that were mapped from a file, and the code and state of
    your own modules. It names installed libraries, and does not hold them.

    Args:
        learner: Any proxy of the learner.
        path: The file, which the worker opens as you. A link is followed, and a replaced file keeps
            its mode and its group. A read-only file is refused.
        with_loss: Goes ahead without a daemon thread, a child process, random state, or an object
            that has stayed in your process, such as a `gpud.ref`. Such an object raises when the
            restored learner uses it.

    Raises:
        TransferError: A part cannot be saved, or has stayed in your process. The message gives its
            path.
        DaemonError: The file would lack a daemon thread, a child process or random state, or
            another thread or child is still at work after 60 s.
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
    """Makes a new learner from a checkpoint.

        learn = gpud.restore("run.gpud", device="cuda:1")

    Like any pickle, the file runs code. Restore only one that you trust.

    The learner goes on with its own random numbers, so on the same kind of device it continues
    exactly. Tensors go to the new device as in `gpud.move`. It has this process's interpreter and
    directory, and each call runs under its caller's settings. In any process but the one that made
    it, its code keeps the globals that it was saved with.

    Args:
        path: The checkpoint.
        name, device, gpus, keep, replace, memory, exclusive, queue_timeout, recover: As for
            `gpud.learner`. None of them comes from the file. A learner of the same name is replaced
            only once the file has loaded.
        seed: Gives it new random numbers.
        any_libraries: Tries a file that other versions of its libraries wrote. Builds such as
            `+cpu` and `+cu124` count as the same version anyway.

    Returns:
        A `LearnerProxy`.

    Raises:
        InvalidRequest: The file is no checkpoint, is a notebook's, has the format of a later
            release, or is damaged. Each 4 MiB has a CRC-32, and no pickle is loaded before its own
            have matched.
        DaemonError: Another minor version of Python, or another version of a library whose objects
            it holds, wrote the file.

    Files that the learner had open or mapped:
        - They are found again by path. One above 16 MiB is known by its size, its ends and its
          time, so copy it with `cp -p` or `rsync -a`. A log that has only grown counts as
          unchanged, and the learner goes on at its end.
        - The checkpoint has a copy of each file that was deleted or in `/dev/shm`, and uses it. It
          also uses its copy of a file of up to 16 MiB that was only read, if that is missing or has
          changed.
        - A file that was both read and written, or only written and of up to 16 MiB, is written
          again if it is missing, with its folder. If it has changed, the restore is refused until
          you move it aside.
        - For any other file that is missing or has changed, the restore is refused.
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
