"""The versions and settings that a result depends on."""

from __future__ import annotations

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gradcheck.autodiff import private


def describe_environment() -> dict[str, Any]:
    return {
        "tensorflow": tf.__version__,
        "keras": keras.__version__,
        "numpy": np.__version__,
        "device": "GPU" if tf.config.list_physical_devices("GPU") else "CPU",
        "onednn": private.onednn_is_on(),
        "op_determinism": private.op_determinism_is_on(),
    }
