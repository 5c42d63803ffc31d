"""Taking GPU memory back from ordinary objects, in the process that holds them."""

import sys
import threading

import cloudpickle
import destroyed
import gpud
import pytest
import torch
from gpud import _reclaim

cloudpickle.register_pickle_by_value(sys.modules[__name__])

MIB = 1 << 20


def main():
    return vars(sys.modules["__main__"])


def folds_stay_flat(_):
    reserved, strays = [], []
    for _fold in range(3):
        trainer = destroyed.Trainer(destroyed.net("cuda"))
        trainer.model.register_buffer("ballast", torch.empty(64 * MIB, device="cuda"))
        strays.append(trainer.model.state_dict())
        receipt = gpud.destroy(trainer)
        reserved.append(torch.cuda.memory_reserved())
    assert len(set(reserved)) == 1 and reserved[0] < 128 * MIB
    assert receipt.freed_bytes >= 256 * MIB and "CUDA context of its own" in repr(receipt)


def test_an_object_goes_and_all_else_stays():
    with gpud.learner(destroyed.Notebook) as learn:
        for check in destroyed.CHECKS:
            learn.check(check.__name__, "cuda")
        gpud.apply(learn, folds_stay_flat)
        freed, output = learn.destroy_one("cuda")
        destroyed.park_without_loss(learn)
        assert freed and learn.after_parking("cuda") == ("<destroyed LSTM>", output)


def all_is_as_before(_):
    def begin():
        torch.manual_seed(0)
        trainer = destroyed.Trainer(destroyed.net("cuda"))
        layers = torch.nn.LSTM(64, 64).cuda(), torch.jit.script(torch.nn.Linear(64, 64).cuda())
        hidden = layers[1](layers[0](torch.randn(8, 64, device="cuda"))[0])
        return trainer, layers, trainer.model(hidden).square().sum().cpu()

    def finish(trainer, layers, loss):
        loss.backward()
        trainer.optimizer.step()
        return [
            *trainer.model.parameters(),
            *(w.grad for each in layers for w in each.parameters()),
        ]

    expected = [each.cpu() for each in finish(*begin())]
    for is_asked in (True, False):
        state = begin()
        weight = state[0].model[0].weight
        row, version = weight.detach()[0], weight._version
        moved = _reclaim.move_to_host()
        assert moved.nbytes > 4 * destroyed.NBYTES and not moved.staying
        assert not torch.cuda.memory_allocated()
        # Otherwise the first use brings it back.
        if is_asked:
            moved.bring_back()
            assert type(weight) is torch.nn.Parameter and weight._version == version
        assert all(map(torch.equal, (each.cpu() for each in finish(*state)), expected))
        assert row.data_ptr() == weight.data_ptr()
        moved.bring_back()


def what_is_in_use_stays(_):
    class Array:
        """As CuPy's does."""

        def __init__(self, tensor):
            self.__dict__["interface"] = tensor.__cuda_array_interface__

        __cuda_array_interface__ = property(lambda self: self.interface)

    first, second, third, free = (torch.ones(MIB // 4, device="cuda") for _ in range(4))
    exported = [torch.from_dlpack(first), Array(second)]
    main().update(used=third, has_begun=threading.Event(), may_end=threading.Event())
    exec("def serve(): has_begun.set(); may_end.wait(); (lambda: used.add_(1))()", main())
    (thread := threading.Thread(target=main()["serve"], name="server")).start()
    main()["has_begun"].wait()
    del third
    moved = _reclaim.move_to_host()
    main()["may_end"].set()
    thread.join()
    assert moved.nbytes == MIB and exported[0].sum() == MIB // 4 and main().pop("used")[0] == 2
    assert sorted(moved.staying) == [
        "1.0 MiB stays on the GPU, since the thread 'server' could use it",
        "3.0 MiB stays on the GPU, since native code or another library has its address",
    ]
    moved.bring_back()

    graph = torch.cuda.CUDAGraph()
    assert "a CUDA graph" in _reclaim.move_to_host().staying[0]
    assert gpud.destroy(free).outcome == "not freed" and graph


def no_room_loses_nothing(_):
    tensors = [torch.full((8 * MIB,), float(each), device="cuda") for each in range(3)]
    moved = _reclaim.move_to_host()
    room = torch.cuda.memory_reserved() + 48 * MIB
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    for attempt in (moved.bring_back, lambda: tensors[2].sum()):
        with pytest.raises(torch.cuda.OutOfMemoryError):
            attempt()
    torch.cuda.set_per_process_memory_fraction(1.0)
    moved.bring_back()
    assert [each.mean().item() for each in tensors] == [0, 1, 2]


def test_tensors_move_to_the_host_and_back():
    with gpud.learner(destroyed.Notebook) as learn:
        for check in (all_is_as_before, what_is_in_use_stays, no_room_loses_nothing):
            gpud.apply(learn, check)


def ruin_the_context(notebook):
    torch.manual_seed(0)
    notebook.trainer = destroyed.Trainer(destroyed.net("cuda"))
    notebook.layer, notebook.host = torch.nn.LSTM(4, 4).cuda(), torch.arange(4).pin_memory()
    notebook.generator = torch.Generator("cuda").manual_seed(3)
    notebook.stream, notebook.scaler = torch.cuda.Stream(), torch.amp.GradScaler()
    notebook.scaler.scale(torch.ones((), device="cuda"))
    x = torch.randn(MIB, 1, device="cuda")
    notebook.loss = notebook.trainer.model(x[:64].T).sum().cpu()
    main().update(trainer=notebook.trainer, both=[x, x[0]], host=notebook.host, _3=x)
    held = _reclaim.on_gpu()
    assert [name for name, _ in held] == ["both", "trainer"] and held[0][1] == 4 * MIB
    state = torch.cuda.get_rng_state().tolist()
    with pytest.raises(RuntimeError, match="device-side assert"):
        x[torch.tensor([MIB], device="cuda")].cpu()
    return _reclaim.lose_device("an index was out of range"), state


def afterwards(notebook):
    with pytest.raises(gpud.LearnerDestroyed, match="an index was out of range"):
        notebook.trainer.model(torch.ones(64, device="cuda"))
    assert notebook.host.cuda().sum() == 6 and notebook.generator.initial_seed() == 3
    return torch.cuda.get_rng_state().tolist()


def test_the_host_s_variables_outlast_a_ruined_context():
    with gpud.learner(destroyed.Notebook, seed=0) as learn:
        affected, state = gpud.apply(learn, ruin_the_context)
        assert affected == ["both", "trainer"]
        assert gpud.park(learn, with_loss=True).verified
        assert gpud.apply(learn, afterwards) == state
