"""Pretrained weights and real tokenised text, from the Hugging Face hub."""

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

MINILM, GPT, RESNET = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "distilbert/distilgpt2",
    "timm/resnet18.a1_in1k",
)
TEXTS = [
    "A wrong gradient raises no error, and the model just trains a little worse than it should.",
    "The ferry leaves at six.",
    "She measured the river at three places before the rain came, and wrote each depth in a book.",
    "Bread rises slowly in a cold kitchen.",
]


def weights_of(name):
    return load_file(hf_hub_download(name, "model.safetensors"))


def tokens_for(name):
    """Padded with zeros."""
    tokenizer = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    tokenizer.no_padding()
    rows = [list(text.ids) for text in tokenizer.encode_batch(TEXTS)]
    return np.array([row + [0] * (max(map(len, rows)) - len(row)) for row in rows], "int32")
