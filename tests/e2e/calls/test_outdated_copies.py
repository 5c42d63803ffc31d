"""What one side has changed is never silently replaced by, or mistaken for, an older value."""

import textwrap

import pytest
from support import script

REFUSED = """
def refused(call, *args):
    try:
        call(*args)
    except gpud.Conflict as error:
        return str(error)
"""


def run(folder, source):
    script(REFUSED + textwrap.dedent(source), cwd=folder)


def test_a_model_that_a_learner_has_trained_is_not_evaluated_or_saved_here(tmp_path):
    (tmp_path / "nets.py").write_text("import torch\nnet = torch.nn.Linear(1, 1)")
    source = """
        import copy, io, nets, torch, warnings
        warnings.simplefilter("ignore")
        frozen = torch.nn.Linear(1, 1).requires_grad_(False)
        model, x = torch.nn.Sequential(frozen, torch.nn.Linear(1, 1)), torch.ones(1)
        def train(net):
            net(x).backward(), torch.optim.SGD(net.parameters(), 1).step(), net.zero_grad()
        def predict(net):
            with torch.no_grad(): return net(x).item()
        uses = predict, torch.nn.Module.state_dict, lambda net: torch.save(net, io.BytesIO())
        before, learn = predict(model), gpud.learner(dict)
        def there(function): return gpud.apply(learn, lambda _: function(model))

        assert there(predict) == predict(model)
        for _ in range(2):
            there(train)
            assert all("gpud.pull" in refused(use, model) for use in uses)
            assert predict(copy.deepcopy(model)) == before != there(predict)
            assert not any(refused(use, frozen) for use in uses)
            gpud.pull(learn, "model")
            assert (before := predict(model)) == there(predict)
        there(train), gpud.push(learn, "model")
        assert predict(model) == there(predict) == before

        passed, start = copy.deepcopy(model), copy.deepcopy(model)
        learn["passed"], built = passed, gpud.learner(lambda net: [net], start)
        gpud.apply(built, lambda own: train(own[0]))
        gpud.apply(learn, len), gpud.apply(learn, lambda own: train(own["passed"]))
        assert refused(predict, passed)
        gpud.apply(learn, lambda *_: None, passed)
        assert predict(passed) == gpud.apply(learn, lambda own: predict(own["passed"]))
        assert predict(start) == before

        gpud.apply(learn, lambda _: train(nets.net)), there(train), learn.destroy()
        assert all(refused(use, net) for use in uses for net in (model, nets.net))
        train(model), train(nets.net)
        assert not any(refused(use, net) for use in uses for net in (model, nets.net))
    """
    run(tmp_path, source)


@pytest.mark.slow
def test_calls_side_by_side_do_not_undo_each_others_changes_to_a_librarys_data(no_torch, tmp_path):
    source = """
        import numpy as np, os, time
        from PIL import Image, ImageFilter
        def both(change):
            def trial(at):
                open(f"{id_of_case}-{at}", "w").close()
                while not os.path.exists(f"{id_of_case}-{1 - at}"): time.sleep(0.01)
                change(at)
            gpud.isolated(trial).map([0, 1], max_workers=2, progress=False)
        image, kernel = Image.new("L", (2, 1)), ImageFilter.GaussianBlur(np.zeros(2))
        for id_of_case, (change, clashes) in enumerate([
            (lambda at: image.putpixel((at, 0), 9), True),
            (lambda at: setattr(kernel, "radius", kernel.radius + at), True),
            (lambda at: setattr(kernel, "_cache", image.getpixel((at, 0)) + kernel.radius), False),
        ]):
            assert bool(refused(both, change)) == clashes, id_of_case
    """
    run(tmp_path, source)
