"""A PyTorch rule that is right in a plain call, and can be wrong in each way of using it."""

import torch


def as_if_contiguous(tensor):
    """What pointer arithmetic reads. It wraps round, to stay inside the memory."""
    room = tensor.untyped_storage().nbytes() // tensor.element_size()
    places = (tensor.storage_offset() + torch.arange(tensor.numel())) % room
    return tensor.as_strided((room,), (1,), 0)[places].view(tensor.shape)


def product(fault=None):
    """x² w, and x w. A `fault` is the name of the context that shows it."""
    workspace = {}

    def read(tensor, context):
        return as_if_contiguous(tensor if fault == context else tensor.contiguous())

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(x, w):
            x = read(x, "strided_inputs")
            return x * x * w, x * w

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.set_materialize_grads(False)
            ctx.x, ctx.w = (tensor.detach().clone() for tensor in inputs)
            workspace["x"] = ctx.x

        @staticmethod
        def backward(ctx, *cotangents):
            is_unused = any(u is None for u in cotangents)
            if fault == "unused_output" and is_unused:
                return None, None
            if fault == "frozen_inputs" and not ctx.needs_input_grad[1]:
                return None, None
            x = workspace["x"] if fault == "reuse" else ctx.x
            a, b = (0 * x if u is None else read(u, "strided_upstream") for u in cotangents)
            dx, dw = (2 * a * x + b) * ctx.w, (a * x * x + b * x).sum(0)
            if fault == "second_backward":
                ctx.x.zero_()
            return dx, dw

        @staticmethod
        def vmap(info, in_dims, x, w):
            w = w[:, None] if fault != "vectorized" else w[:1, None]
            return (x * x * w, x * w), (0, 0)

    def call(x, w):
        if fault == "no_tape" and not torch.is_grad_enabled():
            return x * x * w, x * w + 0.1
        return Product.apply(x, w)

    return call
