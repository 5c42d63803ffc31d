"""Lists the optimisers and precisions that can be chosen by name, and what torch calls each.

It does not import torch, so that a client can check a name before any worker starts.
"""

OPTIMIZERS = {"sgd": "SGD", "adam": "Adam", "adamw": "AdamW"}
PRECISIONS = {"fp32": None, "bf16": "bfloat16", "fp16": "float16"}
