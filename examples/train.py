"""An ordinary training script, with a wrong gradient in it. It trains, and raises no error.

To find the fault, run `gradcheck watch examples/train.py`.
"""

import torch
from torch import nn


class Softplus(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(y := nn.functional.softplus(x))
        return y

    @staticmethod
    def backward(ctx, dy):
        return dy * ctx.saved_tensors[0].sigmoid()  # the slope is the sigmoid of the input


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = nn.Linear(8, 32), nn.Linear(32, 1)

    def forward(self, x):
        return self.head(Softplus.apply(self.hidden(x)))


torch.manual_seed(0)
model = Net()
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
for step in range(1, 401):
    x = torch.randn(16, 8)
    loss = nn.functional.mse_loss(model(x), x.sin().sum(1, keepdim=True))
    (loss / 2).backward()
    if step % 2 == 0:
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
print(f"final loss: {loss.item():.3f}")
