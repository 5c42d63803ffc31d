"""`gpud.destroy` on ordinary objects, on `cpu`."""

import os
import subprocess
import sys

import cloudpickle
import destroyed
import gpud
import pytest
from workloads import Box

cloudpickle.register_pickle_by_value(sys.modules[__name__])


def test_an_object_goes_and_all_else_stays():
    with gpud.learner(destroyed.Notebook) as learn:
        for check in destroyed.CHECKS:
            learn.check(check.__name__, "cpu")


def test_destroyed_objects_are_parked_without_loss():
    with gpud.learner(destroyed.Notebook) as learn:
        freed, output = learn.destroy_one("cpu")
        destroyed.park_without_loss(learn)
        assert freed and learn.after_parking("cpu") == ("<destroyed LSTM>", output)


def test_fastai_s_learner_is_destroyed_and_its_callbacks_are_used_again():
    def folds(_):
        from fastai.data.core import DataLoaders
        from fastai.learner import Callback, Learner

        rows = [(destroyed.torch.ones(64), destroyed.torch.ones(1))] * 8
        dls, cbs, models = DataLoaders.from_dsets(rows, rows, bs=4), [Callback()], []
        for _fold in range(2):
            learn = Learner(dls, destroyed.net("cpu"), destroyed.nn.MSELoss(), cbs=cbs)
            learn.fit(1)
            models.append(learn.model)
            with pytest.raises(gpud.InvalidRequest, match="gpud kernel install"):
                learn.purge()
            assert learn.destroy().freed_bytes >= 3 * destroyed.NBYTES
            assert learn.destroy().freed_bytes == 0
        destroyed.refused(lambda: learn.fit(1), lambda: models[0](rows[0][0]))

    with gpud.learner(Box) as learn:
        gpud.apply(learn, folds)


@pytest.mark.parametrize("value", [7, None, [1], Box(), sys, Box])
def test_a_thing_without_tensors_is_refused(value):
    with pytest.raises(gpud.InvalidRequest, match="holds no tensors to destroy"):
        gpud.destroy(value)


@pytest.mark.parametrize("function", [gpud.park, gpud.memory])
def test_the_notebook_s_functions_need_the_kernel(function):
    with pytest.raises(gpud.InvalidRequest, match="gpud kernel install"):
        function()
    with pytest.raises(gpud.InvalidRequest, match="takes a proxy"):
        function(None)


def test_in_the_kernel_a_parking_is_asked_for():
    def cell(_, id):
        from gpud._runtime import wishes

        os.environ["GPUD_KERNEL"], wishes.current = id, wishes.Wishes()
        main = sys.modules["__main__"]
        main._ = main.backbone = destroyed.nn.Linear(64, 64)
        main._ = [main._.weight]
        receipts = [gpud.destroy(destroyed.net("cpu", main.backbone)) for _ in range(2)]
        assert wishes.current == wishes.Wishes(park=True, remarks=list(receipts[0].kept))
        path = gpud.memory(libraries=False).holders[0].path
        gpud.destroy(main.backbone)
        assert not wishes.current.remarks
        wishes.current = wishes.Wishes()
        assert gpud.park(with_loss=True) is None and wishes.current == wishes.Wishes(True, True)
        return receipts[1].kept, path

    with gpud.learner(Box) as learn:
        assert gpud.apply(learn, cell, gpud.info(learn).id) == (
            ("kept 16.2 KiB on cpu, since `backbone` names it (gpud.destroy(backbone) frees it)",),
            "backbone",
        )


def test_a_process_without_torch_does_not_import_it():
    source = """if True:
        import sys
        from gpud import _reclaim
        moved = _reclaim.move_to_host()
        moved.bring_back()
        assert not (moved.nbytes or moved.staying or _reclaim.on_gpu() or _reclaim.lose_device(""))
        assert "torch" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", source], check=True)
