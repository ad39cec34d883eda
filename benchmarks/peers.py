"""Each checker as `verdict(fn, x, seed)`, on the same TensorFlow function."""

import importlib.util
import warnings

import numpy as np
import tensorflow as tf

import gradcheck


def value(fn, x):
    return np.array(fn(tf.constant(x)))


def pull(fn, x, upstream):
    x = tf.constant(x)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = fn(x)
    return np.array(
        tf.convert_to_tensor(tape.gradient(y, x, tf.constant(upstream, y.dtype), "zero"))
    )


def ours(fn, x, seed):
    return str(gradcheck.check(fn, x, seed=seed).verdict)


def tensorflow(fn, x, seed):
    (analytic,), (numeric,) = tf.test.compute_gradient(fn, [x])
    return "pass" if np.abs(analytic - numeric).max() <= 1e-3 else "fail"


def pytorch(fn, x, seed, fast=False):
    import torch

    class Bridge(torch.autograd.Function):
        @staticmethod
        def forward(context, source):
            context.point = source.detach().numpy().copy()
            return torch.from_numpy(
                value(fn, context.point).astype(x.dtype)
            )  # fast mode needs one type

        @staticmethod
        def backward(context, upstream):
            return torch.from_numpy(pull(fn, context.point, upstream.numpy()))

    single = {"eps": 1e-3, "atol": 1e-3, "rtol": 1e-3} if x.dtype == np.float32 else {}
    source = torch.tensor(x, requires_grad=True)
    with warnings.catch_warnings(action="ignore"):
        options = {"fast_mode": fast, "raise_exception": False, "check_undefined_grad": False}
        right = torch.autograd.gradcheck(Bridge.apply, source, **options, **single)
    return "pass" if right else "fail"


def jax(fn, x, seed):
    from jax import config, test_util

    config.update("jax_enable_x64", True)

    def with_pull(point):
        return value(fn, point), lambda upstream: (pull(fn, point, upstream),)

    try:
        test_util.check_vjp(lambda point: value(fn, point), with_pull, (x,))
    except AssertionError:
        return "fail"
    return "pass"


TORCH_SETTINGS = "float64: its defaults; float32: eps, atol and rtol 1e-3"
_ALL = {
    "gradcheck": ("gradcheck", ours, "none"),
    "tf.test.compute_gradient": ("tensorflow", tensorflow, "default step, largest difference 1e-3"),
    "torch gradcheck": ("torch", pytorch, TORCH_SETTINGS),
    "torch gradcheck, fast": ("torch", lambda *a: pytorch(*a, fast=True), TORCH_SETTINGS),
    "jax check_vjp": ("jax", jax, "its defaults for each dtype"),
}
CHECKERS = {name: run for name, (needs, run, _) in _ALL.items() if importlib.util.find_spec(needs)}
THRESHOLDS = {name: threshold for name, (_, _, threshold) in _ALL.items()}
