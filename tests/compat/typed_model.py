"""A model for `gpud create`, whose training depends on a global and on the random state.

The golden files hold a copy, so make them again after changing it.
"""

import torch

calls = 0


class Net(torch.nn.Linear):
    def forward(self, inputs):
        global calls
        if self.training:
            calls += 1
            inputs = inputs + torch.rand_like(inputs) / calls
        return super().forward(inputs)


def build():
    return Net(4, 2).double()


def absolute(outputs, targets):
    return (outputs - targets).abs().mean()
