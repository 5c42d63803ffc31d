"""Keeps a worker in step with its caller's globals, imports, settings and random states.

docs/like-local.md has the general rules. These are the finer ones for modules.

From the caller to the worker:
    - A file that was edited before `import gpud`, and whose old code `__pycache__` lacks, raises
      `TransferError` where its module is used. So does a variable or a setting that cannot be
      pickled.
    - After a reload, existing instances take the new code, as under `%autoreload`. A client that
      attaches with a newer version of a module gives it the new code, and it keeps the variables
      whose lines are unchanged.
    - A library's variable follows if the user's code assigns it, or calls a function that only
      stores a setting. A plain value that a call sets in that way comes back, unless calls run side
      by side.
    - Patches follow, and so do their undoing and registrations such as fastai's `@patch`,
      `singledispatch`, timm's `register_model`, `AutoModel.register`, `ABC.register` and pandas'
      accessors.
    - A module that `__main__` imports with no alias and never uses is imported for its side effect,
      as are the parts of fastai that the caller has. A plugin is imported along with the library
      that it uses. That is a package of up to 12 modules that uses a library other than numpy and
      torch.
    - A lambda or an inner function uses its module's variables, so that module is imported. One
      that has made a learner or a handle, or whose import has not ended, is not imported for that:
      its variables are shared as globals are.
    - A lambda that has taken such copies raises `Conflict` if a call then imports the module and
      changes one of those variables.
    - A module's generator stays in the caller, as an argument does.
    - What the caller's import made is the same in the worker, except values that are named for a
      device, a rank or a pid.

From the worker to the caller:
    - Changes to variables come back, with gradients, and the results and the clearing of
      `functools.cache`. A model that `__main__` imports by name, or an object that is passed, is
      the same object that the module's functions use.
    - A model that a learner trains or replaces there is the learner's own, and a warning says so.
      Its plain attributes come back, and the caller's writes and resets arrive. From an isolated
      call the model comes back, and every later worker is sent it.
    - Where the caller had no model, it gets a proxy: see `lazy_models`. What was assigned along
      with that model comes back too, and is put back as it was when the learner ends.
    - A value that cannot be sent, such as a connection made at first use, stays in the worker with
      the flags that were assigned along with it. In a list the caller gets a placeholder.
    - Of two objects that calls side by side make at first use, the first stands. For models, see
      `rival_models`.
    - A function's attributes, closure and defaults count as variables.

Each call checks the modules' variables on both sides. An array of 512 KiB or more is not read again
on Linux 6.7 and later. A native object, such as a fast tokenizer, is pickled for the check.
"""
