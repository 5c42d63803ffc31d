"""What a call changes on a GPU reaches a caller that has no CUDA context."""

from support import script


def test_a_model_that_a_call_moves_and_trains_comes_back_marked():
    source = """
        import copy, torch
        def make():
            torch.manual_seed(0)
            return torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
        def fit(model, losses):
            model.cuda()
            loss = model(torch.arange(4.0).view(2, 2).cuda()).exp().sum()
            loss.backward(), torch.optim.SGD(model.parameters(), 0.1).step(), model.zero_grad()
            losses.append(loss.detach())
        def twice():
            model, losses = make(), []
            fit(model, losses), fit(model, losses)
            return model.state_dict(), losses
        weights, expected = gpud.isolated(twice)()
        model, losses = make(), []
        mean = model[1].running_mean
        gpud.isolated(fit)(model, losses)
        learn = gpud.learner(dict)
        gpud.apply(learn, lambda _, *parts: fit(*parts), model, losses)
        assert losses == expected and model[1].running_mean is mean
        assert all(torch.equal(each, weights[name]) for name, each in model.state_dict().items())
        assert gpud.isolated(lambda: all(each.is_cuda for each in (*model.buffers(), *losses)))()

        # On the GPU, a write through `.data` shows only in the values.
        big, small = gpud.isolated(lambda: (torch.zeros(1 << 16).cuda(), torch.zeros(3).cuda()))()
        def write(_): big.data[40_000] = small.data[1] = 1
        gpud.apply(learn, write)
        assert (big.sum().item(), small.tolist()) == (1, [0, 1, 0])

        def step(_): fit(model, [])
        model = make()
        gpud.apply(learn, step)
        gpud.push(learn, "model")
        assert gpud.apply(learn, lambda _: all(e.is_cuda for e in model.state_dict().values()))
        gpud.apply(learn, step), gpud.apply(learn, step)
        gpud.pull(learn, "model")
        assert all(torch.equal(each, weights[name]) for name, each in model.state_dict().items())
        assert not torch.cuda.is_initialized()
    """
    script(source)
