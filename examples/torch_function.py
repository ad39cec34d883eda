"""An `autograd.Function` with a mistyped constant, in a bfloat16 model. Run it to see why."""

import torch
from torch import nn

import gradcheck


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * torch.sigmoid(1.702 * x)

    @staticmethod
    def backward(context, dy):
        (x,) = context.saved_tensors
        gate = torch.sigmoid(1.702 * x)
        return dy * gate * (1 + 1.67 * x * (1 - gate))  # the mistake: it should be 1.702


class Block(nn.Linear):
    def forward(self, x):
        return Swish.apply(super().forward(x))


if __name__ == "__main__":
    torch.manual_seed(0)
    model = nn.Sequential(Block(8, 16), nn.LayerNorm(16), nn.Linear(16, 2)).bfloat16()
    print(gradcheck.blame(model, torch.randn(4, 8).bfloat16()))
