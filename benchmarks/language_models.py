"""Verdicts and cost on language models of real size. Each process imports its own framework."""

import importlib

from measuring import COSTS, alone, table

MODELS = [
    ("GPT-2, pretrained", "PyTorch", "float32", "language_torch", "gpt2"),
    ("A transformer", "JAX", "float32", "language_jax", "transformer"),
    ("Llama with a LoRA", "PyTorch", "bfloat16", "language_torch", "llama_with_lora"),
]


def measure(module, name, seed):
    return getattr(importlib.import_module(module), name)(seed)


def run(seed):
    rows = ([*row[:3], *alone(measure, *row[3:], seed)] for row in MODELS)
    yield table(["Model", "Framework", "Type", *COSTS], rows)
