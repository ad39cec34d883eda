import ml_dtypes
import numpy as np
import torch
from torch.nn import functional

from dialects import Dialect


def channels_first(op):
    return lambda self, x, *rest: op(x.permute(0, 3, 1, 2), *rest).permute(0, 2, 3, 1)


class Torch(Dialect):
    name, compiled, namespaces = "torch", "compile", (torch, functional, torch.linalg)
    stop, rfft = staticmethod(lambda x: x.detach()), staticmethod(torch.fft.rfft)
    singular_values, logdet = staticmethod(torch.linalg.svdvals), staticmethod(torch.logdet)
    cholesky, transpose = staticmethod(torch.linalg.cholesky), staticmethod(torch.t)
    convolve = channels_first(lambda x, k: functional.conv2d(x, k.permute(3, 2, 0, 1), padding=1))
    max_pool = channels_first(lambda x: functional.max_pool2d(x, 2))
    resize = channels_first(lambda x, size: functional.interpolate(x, size, mode="bilinear"))
    batch_norm = channels_first(
        lambda x, *own: functional.batch_norm(x, None, None, *map(torch.tensor, own), training=True)
    )

    def tensor(self, array):
        if array.dtype == ml_dtypes.bfloat16:
            return torch.tensor(array.astype(np.float32)).bfloat16()
        return torch.tensor(array)

    def numbers(self, tensor):
        return tensor.numpy(force=True)

    def cast(self, x, dtype):
        return x.to(dtype)

    def pull(self, fn, x, upstream):
        with torch.enable_grad():
            x = x if x.requires_grad else x.detach().requires_grad_()
            return torch.autograd.grad(fn(x), x, upstream, create_graph=True)[0]

    def with_backward(self, fn, spoil):
        def forward(context, x):
            context.save_for_backward(x)
            return fn(x)

        def backward(context, dy):
            (x,) = context.saved_tensors
            source = x if torch.is_grad_enabled() else x.detach()
            return spoil(lambda upstream: self.pull(fn, source, upstream), dy, x)

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        return type("planted", (torch.autograd.Function,), methods).apply

    def sum(self, x, axis=None, keep=False):
        return x.sum(axis, keep)

    def mean(self, x, axis=None, keep=False):
        return x.mean(axis, keep)

    def max(self, x, axis=(), keep=False):
        return x.amax(axis, keep)

    def softmax(self, x):
        return x.softmax(-1)

    def log_softmax(self, x):
        return x.log_softmax(-1)

    def cumsum(self, x):
        return x.cumsum(0)

    def cumprod(self, x):
        return x.cumprod(0)

    def sort(self, x):
        return x.sort().values

    def take(self, x, rows):
        return x[rows]

    def cross_entropy(self, logits, labels):
        return functional.cross_entropy(logits, torch.tensor(labels), reduction="none")


DIALECT = Torch()
