"""Keeps an object and its copy in the other process alike, for as long as both exist.

A link is a number that both sides have for one object. Each side notes the object's state, and
sends what has changed: the client ahead of a call, and the worker after it. An object that has a
link is sent again as its number, so the other side finds the copy that it has.

| A global is | When | Its changes |
|---|---|---|
| followed | Both sides have the same value | Travel both ways |
| trained | The learner has changed the weights of a model in it | Come from the client only |
| own | A cell has assigned it, or a call has assigned it a model | Do not travel |
| disputed | It is trained or own, and the client binds it anew | Stop the calls that use it |
| contested | Both have changed the same part of it | The same |

`outgoing` and `tail` pickle a client's message, and `arrivals` loads it into a `worker_side`.
`writing_back` pickles the answer, and `client_side` applies it.
"""
