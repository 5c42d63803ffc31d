"""A device-side assert is a crash to come back from, and a checkpoint suits any device."""

import sys

import cloudpickle
import gpud
import pytest
import torch

cloudpickle.register_pickle_by_value(sys.modules[__name__])


class Trainer:
    def __init__(self):
        self.model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(8, 1)).cuda()
        self.optimizer = torch.optim.Adam(self.model.parameters())

    def step(self):
        self.optimizer.zero_grad()
        weight = self.model[1].weight
        loss = self.model(torch.ones(4, 8, device=weight.device)).square().mean()
        loss.backward()
        self.optimizer.step()
        return loss.item(), weight.device.type

    def ruin(self, catches):
        self.step()
        try:
            self.model[1].bias[torch.tensor([1 << 40], device="cuda")].item()
        except RuntimeError:
            if not catches:
                raise


def test_training_goes_on_exactly_after_a_device_side_assert_and_from_a_file(tmp_path):
    with gpud.learner(Trainer, seed=1, recover=0) as learn:
        learn.step()
        gpud.checkpoint(learn, tmp_path / "run")
        with pytest.raises(gpud.WorkerDied, match=r"device-side assert.*\n.*is back at") as died:
            learn.ruin(catches=False)
        assert isinstance(died.value.__cause__, RuntimeError)
        with pytest.raises(gpud.WorkerDied, match="CUDA context was ruined"):
            learn.ruin(catches=True)
        recovered = learn.step()
    with gpud.restore(tmp_path / "run") as again:
        assert again.step() == recovered
    with gpud.restore(tmp_path / "run", device="cpu") as on_host:
        assert on_host.step()[1] == "cpu"


@pytest.mark.slow
def test_a_notebook_gets_its_gpus_tensors_back(tmp_path):
    pytest.importorskip("ipykernel")
    import front_end

    with front_end.starter(tmp_path) as start:
        kernel = start("--recover", "1h")
        kernel("import torch\nx = torch.ones(2, device='cuda')")
        error = kernel.run("x += 1\nx[torch.tensor([5], device='cuda')].item()").error
        assert "WorkerDied" in error and "were after [1]" in error
        assert kernel("x.sum().item(), x.is_cuda") == "(2.0, True)"
