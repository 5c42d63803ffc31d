"""Limits workers to the GPUs of the Ray task or actor that is running in this process."""

from __future__ import annotations

import sys

_VISIBLE = "CUDA_VISIBLE_DEVICES"


def confine(env: dict[str, str]) -> None:
    """Sets CUDA_VISIBLE_DEVICES from Ray, which leaves the node's value for a task with no GPU."""
    ray = sys.modules.get("ray")
    if ray is None or "RAY_RAYLET_PID" not in env or env.get("GPUD_JOB") in ("off", "0"):
        return
    if not ray.is_initialized() or ray.get_runtime_context().worker.mode != ray.WORKER_MODE:
        return
    assigned = [str(each) for each in ray.get_gpu_ids()]
    visible = env.get(_VISIBLE)
    # The task may have narrowed the list, or emptied it.
    if visible is None or (visible not in ("", "-1") and set(visible.split(",")) - set(assigned)):
        env[_VISIBLE] = ",".join(assigned)
