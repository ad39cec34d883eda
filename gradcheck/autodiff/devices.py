"""Finds devices for replicas, and keeps their kernels from rounding in other ways."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import tensorflow as tf

from gradcheck.errors import require_count


@contextmanager
def full_float32() -> Iterator[None]:
    """Turns off TensorFloat-32, which leaves a GPU's matmuls and convolutions about 10 bits."""
    before = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(before)


@contextmanager
def unoptimised() -> Iterator[None]:
    """Graphs run the very kernels that an eager call does, and so round alike."""
    option = "disable_meta_optimizer"
    before = tf.config.optimizer.get_experimental_options().get(option, False)
    tf.config.optimizer.set_experimental_options({option: True})
    try:
        yield
    finally:
        tf.config.optimizer.set_experimental_options({option: before})


def use_logical_cpus(count: int = 2) -> bool:
    """Splits the CPU into `count` devices, unless TensorFlow has already started.

    Returns whether at least that many exist. Call it before any op runs, as in a conftest.py.
    """
    require_count("count", count, 1)
    cpu = tf.config.list_physical_devices("CPU")[0]
    if len(tf.config.get_logical_device_configuration(cpu) or [cpu]) >= count:
        return True
    try:
        parts = [tf.config.LogicalDeviceConfiguration() for _ in range(count)]
        tf.config.set_logical_device_configuration(cpu, parts)
    except RuntimeError:
        return False
    return True


def replica_devices(count: int) -> list[str] | None:
    """GPUs if there are enough, else logical CPUs; None if there are too few of both."""
    if len(tf.config.list_physical_devices("GPU")) < count:
        use_logical_cpus(count)
    for kind in ("GPU", "CPU"):
        if len(devices := tf.config.list_logical_devices(kind)) >= count:
            return [device.name for device in devices[:count]]
    return None
