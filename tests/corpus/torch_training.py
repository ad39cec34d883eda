"""A small PyTorch model with one rule that may be wrong, and batches for it."""

import torch
from torch import nn


def steeper(factor):
    class Steeper(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, dy):
            return factor * dy

    return Steeper


def net_with(factor=1.0, dropout=0.2, outputs=2):
    rule = steeper(factor)

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.drop = nn.Linear(4, 6), nn.Dropout(dropout)
            self.last = nn.Linear(6, outputs)

        def forward(self, x):
            return self.last(self.drop(rule.apply(self.first(x)).tanh()))

    return Net()


def loader(rows=48):
    data = torch.utils.data.TensorDataset(torch.randn(rows, 4), 5 * torch.randn(rows, 2))
    return torch.utils.data.DataLoader(data, 4, shuffle=True)


def compiler(change):
    """A back end for `torch.compile` that changes each gradient, as a faulty compiler would."""
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    def backward(graph, _):
        return make_boxed_func(lambda *args: [g if g is None else change(g) for g in graph(*args)])

    return aot_autograd(fw_compiler=lambda graph, _: make_boxed_func(graph), bw_compiler=backward)
