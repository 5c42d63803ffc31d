"""A parked learner comes back on another device, or waits for one."""

import os
import signal

import gpud
import parked_models
import pytest
from support import finish, start_script
from workloads import MIB, Box, take_gpu


def state(learn):
    return gpud.info(learn).state


def test_a_learner_moves_between_devices(gpus):
    gpus.serve()
    learn = gpud.learner(Box, kwargs={"device": "cuda"}, device="cuda:0")

    def place():
        return learn.run(os.getenv, "CUDA_VISIBLE_DEVICES"), learn.device

    learn.run(take_gpu, 64 * MIB)
    assert gpud.move(learn, "cuda:2").freed_bytes == 64 * MIB
    assert (state(learn), place()) == ("ready", ("2", "cuda"))
    pid = gpud.info(learn).pid
    for nowhere in ("cuda:9", "tpu", None):
        with pytest.raises(gpud.InvalidRequest):
            gpud.move(learn, nowhere)
    assert gpud.info(learn).pid == pid
    gpud.move(learn, "cpu")
    assert place() == ("", "cpu")
    gpud.move(learn, 1)
    assert (gpud.info(learn).devices, place()) == (["cuda:1"], ("1", "cuda"))


def test_a_move_from_cpu_leaves_only_host_data_behind():
    def places(own):
        own.random_state = own.generator.get_state()
        weight = own.model[0].weight
        state = own.optimizer.state[weight]
        moving = (weight, weight.grad, state["exp_avg"], own.model[2].running_mean, own.loss)
        staying = (state["step"], own.loader.dataset.tensors[0], own.random_state)
        return [parked_models.places_of(own, *group) for group in (moving, staying)]

    learn = gpud.learner(parked_models.Trainer)
    learn.fit()
    assert gpud.apply(learn, places) == [{"follows"}, {"host"}]


def test_a_queued_restore_or_task_can_be_withdrawn(gpus):
    gpus.set("count", 1)
    gpus.serve()
    client = start_script(
        """
        from workloads import Box
        learn = gpud.learner(Box, kwargs={"log": []}, memory="100%")
        log = learn.log
        gpud.park(learn)
        log.append("kept")
        with gpud.learner(Box, memory="100%"):
            try:
                learn.echo(1)
            except KeyboardInterrupt:
                while gpud.info(learn).state == "queued": pass
                print(gpud.info(learn).state)
            executor = gpud.Executor(1, memory="1GiB")
            task = executor.submit(int)
            while not any(each.wait for each in gpud.status().learners): pass
            executor.kill_workers()
            print(type(task.exception()).__name__)
        print(learn.log)
        """
    )
    assert "number 1 in the queue" in client.stderr.readline()
    client.send_signal(signal.SIGINT)
    assert finish(client) == "parked\nLearnerDestroyed\n['kept']\n"
