"""Defines the public functions for learners and handles, such as `learner` and `share`."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast, overload

from gpud import _adapters
from gpud._client import copies, disk, handle, keywords, second_import, session
from gpud._client.handle import Handle
from gpud._client.launch import Launch
from gpud._client.learner import Learner
from gpud._client.options import Duration, Options, Size, device_text
from gpud._client.request import label_of
from gpud._client.status import LearnerInfo, Status, parse_learner, parse_status
from gpud._mirror import environment
from gpud._mirror.context import Context
from gpud._pickling import diagnosis
from gpud._pickling.pickling import Pickler
from gpud._pickling.stored_globals import Storer
from gpud._reclaim import methods
from gpud._remote.protocols import is_factory, not_a_factory
from gpud._remote.proxy import LearnerProxy, Proxy
from gpud._system import grant, import_hooks, origins
from gpud._system.datagrams import Fd
from gpud._system.errors import InvalidRequest, NoSuchLearner, TransferError
from gpud._system.receipt import Receipt, own_receipt

T = TypeVar("T")

#: Stands for an argument that was left out. None may be a learner that was never made.
NOTEBOOK: Any = ...

_named: weakref.WeakValueDictionary[str, LearnerProxy] = weakref.WeakValueDictionary()


@keywords.checked
def learner(
    model: object,
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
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
) -> LearnerProxy:
    """Puts a model into a new worker process, and returns a proxy for it.

        learn = gpud.learner(Trainer, data, name="net", memory="8GiB")  # Trainer(data) runs there
        learn.fit(epochs=3)
        learn.destroy()

    Args:
        model: A function, class or partial is called in the worker. Any other object, or the value
            of a handle, is copied there. Your code moves it to the GPU, as it would locally.
        args: The positional arguments for `model`.
        kwargs: The keyword arguments for `model`, as a dict.
        name: What `gpud.attach` and the `gpud` command call it. A learner of this session that has
            the name already is replaced.
        device: `"cpu"`, `"cuda"`, one GPU as `"cuda:1"`, `1` or its UUID, or a list of GPUs.
            Numbers follow your `CUDA_VISIBLE_DEVICES`, and nvidia-smi's order without it. The
            default and `"cuda"` take the visible GPUs with the most free memory, in the machine's
            order. If there is no GPU, `"cuda"` is an error, and the default is `cpu` provided that
            `gpus` is 1.
        gpus: How many GPUs it gets. 0 means `cpu`.
        seed: Gives it random numbers of its own. By default, calls draw from your generators.
        keep: Makes it outlast this process, until it is destroyed. It needs a `name`. Where logging
            out would stop it, a warning says what to do.
        replace: Allows it to take the name of a kept learner.
        memory: Bytes, or a size such as `"8GiB"` or `"50%"`. That much is reserved on each device,
            CUDA context included, and is also its limit. On a GPU, torch raises its usual
            out-of-memory error at the limit. For other memory, see `gpud.MemoryLimitExceeded`.
        exclusive: Asks for GPUs with no one else on them.
        queue_timeout: How long it may wait for room, as seconds, a `timedelta` or a duration such
            as `"30m"`. While it waits, it prints its place in the queue and who holds the memory on
            standard error, at most every 10 s. Ctrl-C withdraws it.
        recover: A duration. A call ends with a snapshot if the last is older than this, and after a
            crash the learner is back at that snapshot. See `gpud.Recovery`.

    Returns:
        A `LearnerProxy`.

    Raises:
        InvalidRequest: An option cannot work, or is ambiguous.
        TransferError: The model or an argument cannot be pickled.
        NotAdmitted: It can never fit, is over a quota, or has waited too long.
        DaemonError: The daemon cannot be reached, or the driver is broken.
        WorkerDied: The worker crashed while it built the model.

    Ambiguous options:
        An option that `model` takes too, such as `seed` or `device`, is refused. So is `seed` for a
        function of yours that takes `**kwargs`. Write `kwargs=dict(seed=7)` to give it to the
        model, or pass a lambda to give it to gpud. `device="cpu"` is allowed, and reaches both.

    GPUs inside the worker:
        - The worker numbers its GPUs from `cuda:0`, so write `.to("cuda")`, whichever GPU it has.
        - Setting `CUDA_VISIBLE_DEVICES` there chooses among its own GPUs. In a learner that has
          `2,3`, the value `0` means GPU 2, and deleting the variable gives both. A list of none but
          its own GPUs, such as `3`, is taken as it is. So give each rank a part of the list that
          you read, and not its own number: with `1,2`, both `0` and `1` are GPU 1.
        - That rule also holds under `gpud run` and in the Python processes that a learner starts,
          except one that has `-E`, `-I`, or a `PYTHONPATH` that a shell has replaced.
        - Under `memory`, `torch.cuda.mem_get_info()` gives what torch can still take, and the
          limit. `torch.cuda.set_per_process_memory_fraction` can only lower the limit.

    Replacing a learner:
        - The old learner's files are flushed and it is parked, so that the new one can have its
          memory. If the new one fails to build, its `atexit` hooks do not run, and the old one
          keeps its state and its name.
        - Once the new one is built, the old one is destroyed. Its `atexit` hooks and finalisers do
          not run, since they could undo what the new one has set up. Its files and archives are
          completed and closed, apart from those that the new one has written to.
        - An old learner that is in a call, or that parking would lose a part of, runs on during the
          build. Its threads and children then get to finish. If that takes over 5 s, its id is
          printed, and `gpud status` shows it as `finishing`, without its name. If it is still in a
          call 2 s after the build, it is killed unflushed, and you are told.
        - After a Ctrl-C that comes once the new learner is built, that one runs on, and its id is
          printed for `gpud.attach`.
        - Destroy the old learner first if the new one needs its room, its port or the name of its
          `SharedMemory`. That also saves the time and the host memory of the snapshot.
    """
    options = Options(name, device, gpus, seed, memory, exclusive, queue_timeout, recover)
    if (args or kwargs) and not is_factory(model) and not isinstance(model, Handle):
        raise not_a_factory(model)
    if keep and name is None:
        raise InvalidRequest("a kept learner needs a name", "add name=..., for gpud.attach to find")
    if (stand_in := second_import.stand_in()) is not None:
        return cast(LearnerProxy, stand_in)
    launch = Launch(options, label_of(model), "create", model, args, dict(kwargs or {}))
    old = None if name is None else _named.get(name)
    replaces = old is not None and not target_of(old, "learner")[0].has_ended
    try:
        proxy: LearnerProxy = launch.create(bool(keep), bool(replace))
        if name is not None:
            _named[name] = proxy
    except BaseException:
        # A notebook keeps the traceback, and so the proxy, which would keep the learner alive.
        launch.discard(replaces)
        raise
    return proxy


def attach(name: str) -> LearnerProxy:
    """Finds a learner that exists already, and returns a proxy for it.

        learn = gpud.attach("net")

    It returns at once, even if the learner is parked or is running submitted work. Calls run under
    your directory, environment and settings. Leaving a `with` block on the result does not end the
    learner.

    Args:
        name: The name of a learner of this session, or of a kept one. An id reaches any learner of
            yours, and does not keep it alive.

    Returns:
        A `LearnerProxy`.

    Raises:
        NoSuchLearner: There is none. For a kept learner that a reboot has lost, the message says
            why.
        PermissionDenied: The id is that of another user's learner.
    """
    if (stand_in := second_import.stand_in()) is not None:
        return cast(LearnerProxy, stand_in)
    proxy = _named.get(name)
    is_cut_off = proxy is not None and target_of(proxy, "attach")[0].recovery.is_cut_off
    if proxy is None or is_cut_off or info(proxy).state == "ended":
        try:
            proxy = _named[name] = Learner(Context(), "attach", name=name).root()
        except session.NotFound as error:
            raise NoSuchLearner(*error.args) from None
    target_of(proxy, "attach")[0].is_borrowed = True
    return proxy


def named(name: str) -> LearnerProxy | None:
    """The proxy that this process has for a name."""
    return _named.get(name)


def ref(obj: T) -> T:
    """Marks an argument to stay in this process. The worker gets a proxy that calls back to it.

        learn.fit(on_epoch=gpud.ref(logger))

    A callback through it draws the random numbers that it would locally.

    A generator, an open file, a queue, an event, a semaphore and an Optuna trial stay without this
    mark, anywhere in an argument or a global. A wait on one ends up to 20 ms late, and such a file
    has no `fileno()`.

    Args:
        obj: Any object.

    Returns:
        The mark, to be passed to a call. `gpud.share` refuses it with `TransferError`.
    """
    return cast(T, _Ref(obj))


class _Ref:
    def __init__(self, obj: object) -> None:
        self._obj = obj

    def _gpud_reduce_(self, pickler: Pickler) -> Any:
        if pickler.lend is None:
            raise TransferError(
                "a gpud.ref can only be passed to a call", "share the object itself"
            )
        return pickler.lend(self._obj)


def push(learner: Proxy, *names: str) -> None:
    """Gives a learner these globals as you have them, in place of what it has made of them.

        gpud.push(learn, "model", "optimizer")

    This settles a `Conflict` in your favour. In a `%%gpud` cell, `-i model` does the same.

    Args:
        learner: Any proxy of the learner.
        names: The names of globals of your script or notebook.

    Raises:
        InvalidRequest: You have no such global.
    """
    own, _ = target_of(learner, "push")
    if missing := [name for name in _of_globals(names, "push") if name not in origins.main()]:
        raise InvalidRequest(f"you have no global named {missing[0]!r}", "check its spelling")
    own.push(list(names))


def pull(learner: Proxy, *names: str) -> None:
    """Makes these globals of yours as the learner has them. A model is changed in place.

        gpud.pull(learn, "model", "optimizer")

    A global becomes the learner's own when the learner trains a model in it or assigns it one, or
    when a `%%gpud` cell assigns it. Until you pull such a model:

    - Your weights stay as they were, and your other changes to it still reach the learner.
    - To call it in eval mode or without gradients, to take its `state_dict()` or to `torch.save` it
      raises `Conflict`, until you write to its weights. `copy.deepcopy` gives you the old model.
    - Its `training` mode, its learning rate and other plain attributes still come back, so a reset
      such as `model.hidden = None` reaches the learner too.
    - Its gradients are in the learner, and `zero_grad()` here clears them there. Any other use of
      them here, such as `optimizer.step()`, raises `Conflict` while the learner lives.

    Args:
        learner: Any proxy of the learner.
        names: The names of globals of your script or notebook.
    """
    own, _ = target_of(learner, "pull")
    own.pull(_of_globals(names, "pull"))


def _of_globals(names: tuple[object, ...], function: str) -> list[str]:
    if not names or not all(type(name) is str for name in names):
        raise InvalidRequest(
            f"gpud.{function} takes the names of globals", f'write gpud.{function}(learn, "model")'
        )
    return list(map(str, names))


def hide_gpus() -> None:
    """Keeps this process off CUDA, while its workers still get their GPUs.

        import gpud
        gpud.hide_gpus()  # before anything uses the GPU

        import torch
        device = "cuda" if torch.cuda.is_available() else "cpu"  # "cuda", if workers can have a GPU
        model = gpud.learner(torch.nn.Linear(4, 2).to(device))
        model(torch.ones(8, 4, device=device))

    A tensor that you move to the GPU then stays on the host, and goes to the GPU when it reaches a
    worker. So this process makes no CUDA context, which no destroy could free.

    - torch reports one GPU, with its name, capability and memory. So fastai's loaders, Lightning's
      `Trainer` and transformers' `TrainingArguments` choose it, and `torch.load` reads a GPU's
      files.
    - What you compute here runs on the CPU, and draws from the CPU's random numbers. `is_cuda`
      stays false here, so `DataParallel` runs only in a learner.
    - What needs a context, such as a stream or an event, raises an error. Do that in a learner.
    - Other libraries, and the programs that you start, see no GPU.
    - In a learner and its children the call does nothing, so a module may begin with it.

    Raises:
        InvalidRequest: This process has already initialised CUDA.
    """
    # A module that begins with this call is imported in workers too.
    if grant.is_in_a_learner():
        return
    if any(adapter.holds_a_context() for adapter in _adapters.active()):
        hint = "restart, and call gpud.hide_gpus() before anything uses the GPU"
        raise InvalidRequest("this process has already initialised CUDA", hint)
    os.environ[environment.HIDDEN] = environment.visible_gpus(os.environ)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    import_hooks.when_imported(
        "torch", lambda: _adapters.for_module("torch").hide_gpus(), hide_gpus
    )


def target_of(proxy: object, function: str) -> tuple[Learner, int]:
    """A proxy's learner, and its object's key there."""
    if not isinstance(proxy, Proxy):
        raise InvalidRequest(
            f"gpud.{function} takes a proxy, and this {type(proxy).__name__} is a local object",
            "pass what gpud.learner returned, or an object reached through it",
        )
    return cast(Learner, proxy._gpud_state.peer), proxy._gpud_state.key


def destroy(learner: object) -> Receipt:
    """Frees the memory of a learner or of an ordinary object, and says what was freed.

        print(gpud.destroy(learn))  # a learner: its worker is killed
        print(gpud.destroy(model))  # a model of this process: its tensors are freed

    A learner can be destroyed in every state and from any thread. Its worker is killed, and the
    call waits until the memory is back. A file from `open` keeps what finished calls have written,
    but an archive or a compressed file is left incomplete. A second destroy returns the same
    receipt.

    Args:
        learner: Any proxy of a learner, or a name or an id as for `gpud.attach`. Or a torch model,
            optimiser or tensor of this process, or an object that holds some, such as a trainer or
            a pipeline. Once gpud is imported, a fastai `Learner` also has `learn.destroy()`.

    Returns:
        A `Receipt`.

    Raises:
        NoSuchLearner: No learner has that name or id.
        InvalidRequest: The object holds no tensors, or is a model that another thread is running.
            A list or dict of models is refused too: destroy each in turn.

    An ordinary object:
        - Its weights, gradients, buffers and optimiser state are freed, and torch's cache is
          emptied. Its `__del__` runs and it is left empty, whoever holds it, so read its results
          first. The hooks that it has put on other objects go too.
        - A part is freed even if a list, a dict, `Out`, `_`, a traceback, a view or an optimiser
          made for the model refers to it. Using the part then raises `LearnerDestroyed`. A
          `state_dict()` is a dict of views, so save it or `copy.deepcopy` it first.
        - A part is kept if a global or local variable names it directly, or if another model or
          object of yours holds it. So after `trainer = Trainer(model)`, destroy both. The receipt's
          `kept` says what was kept, and shows the line that frees it.
        - Data sets and loaders are kept, with all that they hold. So is a batch, a result, a buffer
          or a tensor that the model was made from, if it is in a list or dict of yours. A result
          keeps its values and loses its autograd graph.
        - An optimiser takes only its own state along.
        - Memory that a numpy array, another library's array or a CUDA graph uses stays valid, and
          the receipt says "not freed".
        - The gpud kernel frees the CUDA context when the cell ends. Anywhere else the context
          stays, and the receipt says so.
    """
    if issubclass(type(learner), Proxy):
        return target_of(learner, "destroy")[0].destroy()
    if type(learner) is not str:
        return methods.destroy(learner)
    own = session.current()
    named = [each for each in own.all_learners() if each["name"] == learner]
    # Never another session's, which may be a notebook that only happens to use the same name.
    ours = [each for each in named if own.owns(each)]
    kept = [each for each in named if each["kept"] and each["uid"] == os.geteuid()]
    if found := ours or kept:
        return _destroy_each([each["id"] for each in found])[-1]
    with contextlib.suppress(session.NotFound, InvalidRequest):
        if own.ask("info", id=learner)["id"] == learner:
            return _destroy_each([learner])[0]
    if (ended := _named.get(learner)) is not None:
        return destroy(ended)
    raise NoSuchLearner(
        f"{learner!r} is no id, and names neither a learner of this session nor a kept one",
        "gpud.status() lists the learners, with their ids",
    )


def destroy_all() -> list[Receipt]:
    """Destroys every learner of this session, except those made with `keep=True`.

    Returns:
        A `Receipt` for each.
    """
    own = session.current()
    return _destroy_each([each["id"] for each in own.all_learners() if own.owns(each)])


def _destroy_each(ids: list[str]) -> list[Receipt]:
    own = session.current()
    here = {each.id: each for each in list(own.learners)}
    # All at once, so that the waits for their memory overlap.
    for id in ids[1:]:
        if id in here:
            here[id].flush()
        own.notify("destroy", id)
    return [
        here[id].destroy() if id in here else own_receipt(own.ask("destroy", id=id)["receipt"])
        for id in ids
    ]


@overload
def park(*, with_loss: bool = False) -> None: ...
@overload
def park(learner: Proxy, *, with_loss: bool = False) -> Receipt: ...
def park(learner: object = NOTEBOOK, *, with_loss: bool = False) -> Receipt | None:
    """Saves a learner as a snapshot and ends its worker. Its next use brings it back.

        print(gpud.park(learn))
        learn.step()  # in a new worker

    docs/parking.md explains parking. The lists below give the details, which also hold for
    checkpoints and recovery.

    Args:
        learner: Any proxy of the learner. In the gpud kernel, leave it out to park the notebook
            when the cell ends.
        with_loss: Goes ahead even if a daemon thread, a child process or random state would be
            lost. In the kernel, it drops and names whatever cannot be saved.

    Returns:
        The `Receipt` of the worker, with `snapshot_bytes`. For a notebook it is None, and the
        receipt appears under the cell.

    Raises:
        TransferError: A part cannot be saved or fails its trial, and the message gives its path.
            Such parts are sockets, pipes, database connections, compressed streams, file locks,
            running threads, generators that have started, a descriptor in an attribute named `fd`,
            a part that two TorchScript modules share, and an iterator over a dict that holds it. It
            is also raised for a torch operator or a JAX pytree that was registered other than by an
            import.
        DaemonError: A thread or child is still at work after 60 s, or something would be lost and
            `with_loss` is not set. If its `reason` is `"storage full"`, a kept learner has been
            parked in memory and does not fit on the disk. After any other error the learner is as
            it was.
        HostMemoryError: The host has no room for the snapshot.

    What comes back:
        - The learner's object, the objects of live proxies, the variables of `%%gpud` cells, and
          the globals that it owns or has made. A global of yours travels again with the next
          function that uses it.
        - The functions and classes that those reach, with their globals, and your patches, signal
          handlers and `atexit` hooks.
        - What has changed in imported modules: variables, registries, singletons and class
          attributes.
        - Tensors with their gradients, hooks, ties and views, arrays that share their memory,
          optimisers and schedulers, TorchScript modules, and what `torch.compile` has made, with
          its options, settings and backends.
        - A `DataLoader`'s iterator part of the way through an epoch, and TensorBoard's writers.
        - CUDA streams with their priorities, and events with their times. A stream that another
          library made comes back as one of torch's.
        - Random state, with CUDA's and that of a loader's persistent workers; the directory, the
          path, the environment and libraries' settings.
        - Open files at their positions and with their `fileno()`, or else that number raises.
          Locks, queues, thread pools, weak references, finalisers, cached results, tables keyed by
          `id`, and exceptions with their causes and the lines of their tracebacks.
        - Of the standard library: the state of `logging`, `copyreg` and `mimetypes`; `decimal`'s
          context, `csv`'s dialects, `sqlite3`'s adapters, the locale, the time zone, the temporary
          folder, sockets' timeout and your import finders; `sys.stdout` and `sys.stderr`; and the
          functions, classes and built-ins that you have added.

    What is gone:
        - Autograd graphs, so a backward pass through an earlier result raises.
        - Compiled code, which compiles again, and the kernels that `cudnn.benchmark` chose, which
          it times again.
        - The variables of a traceback's frames, and the idle processes of pools.
        - What a library holds in its own modules and cannot be saved, such as its connections, and
          the rest of the standard library's state, such as the garbage collector's settings. These
          are as after a new import.
        - A descriptor that you keep as a bare number. Using one of a file, a pipe or a folder
          raises `OSError`.

    Random state that cannot be saved:
        - cuDNN's, for an `nn.LSTM`, `nn.GRU` or `nn.RNN` that has `dropout` and is on a GPU.
        - That of a loader's persistent worker whose copy of the data set differs from the
          learner's, as when the data set has a generator of its own. A loader's unfinished iterator
          cannot be saved if its workers have such copies, or an iterable data set.

    How things are saved:
        - An object is saved by its real attributes, whatever its `__getstate__` or `__reduce__`
          would drop. Those methods are used if an attribute cannot be saved, or for a value such as
          a `Path`. What they drop is then put back where that is possible.
        - Workers have a fixed `PYTHONHASHSEED` unless you set one, so sets keep their order. A set
          of objects that hash by address may not.
        - Libraries are imported again. Your own modules are saved whole and do not run again. But
          if one of them holds what cannot be saved, such as a native function, or registers a torch
          operator or a JAX pytree, all of them are imported again: from the code that you imported,
          or else from their present files. A module that cannot be imported without changing an
          existing file then stops the parking.
        - Data that is mapped from a file stays mapped, and only its changed pages are copied. That
          covers weights from safetensors or `torch.load(mmap=True)`, a `numpy.memmap`, and a handle
          of 16 MiB or more. Large stretches of zeros are left out too.
        - The daemon holds up to 240 open or mapped files for a snapshot. So you may delete or
          replace one, or release a handle, but do not overwrite a mapped file in place.
    """
    if learner is NOTEBOOK:
        methods.ask_for_parking("gpud.park()", bool(with_loss))
        return None
    own = target_of(learner, "park")[0]
    receipt = own.park(with_loss=with_loss)
    disk.check_room(own.title, own.facts)
    return receipt


def move(learner: Proxy, device: object) -> Receipt:
    """Parks a learner and brings it back on another device.

        gpud.move(learn, "cuda:1")

    Between GPUs, each tensor comes back on its kind of device. A move to `cpu` takes every tensor
    there, and streams and events then have nothing to wait for.

    A move from `cpu` takes every tensor to the GPU, except those of data sets and samplers,
    optimisers' step counters, random states, and what was on the host when the learner last had a
    GPU. A module in a data set stays with it unless it has parameters.

    `torch.device` values follow the move, as do strings in attributes and globals named `device`,
    `_device`, `DEVICE` or `dev`. A `.cuda()` in your code stays as it is. A GPU's `torch.Generator`
    follows too. It goes on where it was if `cpu` has not drawn from it, and otherwise with new
    numbers.

    Args:
        learner: Any proxy of the learner.
        device: As for `gpud.learner`.

    Returns:
        The `Receipt` of the old worker.

    Raises:
        Error: Any error of `gpud.park`, or of a request for the new device. To move a learner that
            parking would lose a part of, park it first with `with_loss=True`.
    """
    own = target_of(learner, "move")[0]
    if device is None:
        raise InvalidRequest("gpud.move needs a device", 'give one such as "cuda:1" or "cpu"')
    receipt = own.park(device_text(device))
    own.call("root")
    return receipt


def apply(proxy: Proxy, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Runs a function in the worker, on the object that a proxy stands for.

        scheduler = gpud.apply(learn.opt, StepLR, step_size=10)

    Args:
        proxy: Any proxy.
        fn: It is called as `fn(obj, *args, **kwargs)`.
        args, kwargs: The further arguments for `fn`.

    Returns:
        The result of `fn`, as a copy or a proxy like that of any call.
    """
    own, key = target_of(proxy, "apply")
    return own.call("apply", key, fn, args, kwargs)


def fetch(proxy: Proxy) -> Any:
    """Copies a worker's object into this process.

        model = gpud.fetch(learn.model)

    Args:
        proxy: Any proxy.

    Returns:
        The copy, with every tensor on the CPU. Passed to a learner, those that were on a GPU go
        back to one. A queue in it is a copy too. A file is opened again if it is for reading or
        appending.

    Raises:
        TransferError: A part of the object cannot be pickled.
        HostMemoryError: The copy does not fit in host memory.
    """
    own, key = target_of(proxy, "fetch")
    return copies.read(own, lambda source: source.call("fetch", key))


@overload
def share(value: Proxy) -> Handle[Any]: ...
@overload
def share(value: T) -> Handle[T]: ...
def share(value: object) -> Handle[Any]:
    """Copies a value once into host memory, where every worker can map it.

        data = gpud.share(torch.randn(10_000, 512))
        learn = gpud.learner(Trainer, data)  # Trainer gets the tensor

    Args:
        value: Anything that can be pickled. A `numpy.memmap` or a queue in it is copied. Given a
            proxy, it stores the worker's object without passing it through this process.

    Returns:
        A `Handle`.

    Raises:
        TransferError: A part of the value cannot be pickled.
        HostMemoryError: It does not fit in host memory, or in your quota for handles.
    """
    if isinstance(value, Handle):
        return value
    if isinstance(value, Proxy):
        own, key = target_of(value, "share")
        memfd = copies.read(own, lambda source: source.call_unloaded("share", key))
        assert isinstance(memfd, Fd)
        return handle.store(memfd, value._gpud_state.type_name)
    hint = "share only the data, and create that part inside the worker"
    pickler = diagnosis.pickle_or_explain(value, Storer, lambda: [("value", value)], hint)
    return handle.store(pickler.parts.write_memfd(), label_of(value), pickler)


def info(learner: Proxy) -> LearnerInfo:
    """Describes a learner. It never waits for a call, and leaves a parked learner parked.

        gpud.info(learn).state  # "ready"

    Args:
        learner: Any proxy of the learner.

    Returns:
        A `LearnerInfo`.
    """
    return parse_learner(target_of(learner, "info")[0].describe())


def status() -> Status:
    """Describes the machine: its devices, and everyone's learners and handles.

        print(gpud.status())

    Returns:
        A `Status`, which prints as tables.
    """
    return parse_status(session.current().ask("status"))
