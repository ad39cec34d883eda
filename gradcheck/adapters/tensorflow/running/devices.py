"""Finds devices for replicas, and keeps their kernels from rounding in other ways."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

import tensorflow as tf

from gradcheck.errors import require_count


@contextmanager
def full_float32() -> Iterator[None]:
    """Turns off TensorFloat-32, which leaves a GPU's matmuls and convolutions about 10 bits.

    The switch holds for all threads, so it is left alone where there is no GPU.
    """
    switched = has_gpu() and tf.config.experimental.tensor_float_32_execution_enabled()
    if switched:
        tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        if switched:
            tf.config.experimental.enable_tensor_float_32_execution(True)


def has_gpu() -> bool:
    """One that was hidden does not count."""
    return bool(tf.config.get_visible_devices("GPU"))


def leaves_room_on_the_gpu() -> bool:
    """Keeps this process from claiming whole cards. False if it has done so already."""
    if os.environ.get("TF_FORCE_GPU_ALLOW_GROWTH", "").lower() == "true":
        return True
    for gpu in tf.config.get_visible_devices("GPU"):
        limited = tf.config.get_logical_device_configuration(gpu)
        try:
            if not limited and not tf.config.experimental.get_memory_growth(gpu):
                tf.config.experimental.set_memory_growth(gpu, True)
        except RuntimeError:  # TensorFlow has started
            return False
    return True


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
    if len(tf.config.get_visible_devices("GPU")) < count:
        use_logical_cpus(count)
    for kind in ("GPU", "CPU"):
        if len(devices := tf.config.list_logical_devices(kind)) >= count:
            return [device.name for device in devices[:count]]
    return None
