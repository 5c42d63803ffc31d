"""cuDNN keeps the random state of recurrent layers' dropout where no snapshot reaches."""

# ruff: noqa: F401, F811  (fixtures are imported by name)

import gpud
import pytest
import torch
from administration import configure
from fixtures import folder
from support import Daemon, eventually


@pytest.fixture(autouse=True)
def own_cudnn_setting(monkeypatch):
    """A learner's setting comes back to this process."""
    monkeypatch.setattr(torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)


def test_a_layer_whose_dropout_is_cudnns_is_parked_only_with_loss():
    def make():
        layers = torch.nn.LSTM(4, 4, 2).cuda(), torch.nn.GRU(4, 4, 2, dropout=0.5).cuda()
        return torch.nn.ModuleList(layers)

    learn = gpud.learner(make)
    # The simulator has no cuDNN, so it is turned on only while nothing would call it.
    gpud.apply(learn, lambda _: setattr(torch.backends.cudnn, "enabled", True))
    with pytest.raises(gpud.DaemonError, match=r"would lose cuDNN's .* in nn.GRU\n.*with_loss"):
        gpud.park(learn)
    gpud.apply(learn, lambda _: setattr(torch.backends.cudnn, "enabled", False))
    assert gpud.park(learn).verified
    assert gpud.apply(learn, lambda own: own[1].dropout) == 0.5


def test_the_daemon_leaves_such_a_layer_alone_whatever_loss_its_config_allows(folder, monkeypatch):
    config = configure(folder, '[idle]\ntimeout = "200ms"\npark_with_loss = true')
    daemon = Daemon(folder / "s", "--config", config)
    monkeypatch.setenv("GPUD_SOCKET", str(daemon.socket))

    def make():
        layer = torch.nn.LSTM(4, 4, 2, dropout=0.5).cuda()
        torch.backends.cudnn.enabled = True
        return layer

    try:
        learn = gpud.learner(make)
        assert "dropout in nn.LSTM" in eventually(lambda: gpud.info(learn).not_parked_reason)
        assert gpud.info(learn).parkings == 0
    finally:
        daemon.stop()
