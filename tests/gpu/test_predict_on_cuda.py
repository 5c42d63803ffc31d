"""What gpud.predict returns is on the host, and goes back to the GPU that it came from."""

import gpud
import torch


def test_predictions_go_back_to_their_gpu():
    def build():
        class Net(torch.nn.Linear):
            def forward(self, x):
                outputs = super().forward(x)
                return {"there": outputs, "here": outputs.cpu()}

        return Net(4, 4).cuda()

    x = torch.ones(6, 4)
    with gpud.learner(build) as learn:
        for data in (x, x.double().numpy(), torch.utils.data.DataLoader(x, 4)):
            outputs = gpud.predict(learn, data)
            assert outputs["there"].numpy().tolist() == outputs["here"].tolist()
            on_gpu = gpud.apply(learn, lambda _, it: [t.is_cuda for t in it.values()], outputs)
            assert on_gpu == [True, False]
        assert learn(outputs["there"])["there"].shape == (6, 4)
    assert not torch.cuda.is_initialized()
