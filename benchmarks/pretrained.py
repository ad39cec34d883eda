"""Verdicts and cost on pretrained networks. Each process imports its own framework alone."""

import importlib

from measuring import COSTS, alone, table

IN_KERAS = [
    ("minilm", "mixed_bfloat16"),
    ("minilm", "mixed_float16"),
    ("resnet18", "mixed_bfloat16"),
    ("distilgpt2", "float32"),
]


def in_keras(name, policy, seed):
    build = getattr(importlib.import_module("pretrained_keras"), name)
    return importlib.import_module("models").measure(build, policy, "eager", seed)


def in_torch(dtype, seed):
    return importlib.import_module("pretrained_torch").measure(dtype, seed)


def run(seed):
    rows = [
        [name, "TensorFlow", policy, *alone(in_keras, name, policy, seed)]
        for name, policy in IN_KERAS
    ]
    rows.append(["minilm", "PyTorch", "bfloat16", *alone(in_torch, "bfloat16", seed)])
    yield table(["Model", "Framework", "Type", *COSTS], rows)
