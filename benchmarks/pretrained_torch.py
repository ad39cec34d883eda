"""MiniLM as a PyTorch module."""

import contextlib
import copy

import torch
from torch import nn

import gradcheck
from dialects import dialect
from hub import MINILM, tokens_for, weights_of
from measuring import costs

PARTS = {
    "self_attn.out_proj": "attention.output.dense",
    "norm1": "attention.output.LayerNorm",
    "linear1": "intermediate.dense",
    "linear2": "output.dense",
    "norm2": "output.LayerNorm",
}


class MiniLM(nn.Module):
    def __init__(self):
        super().__init__()
        saved = {name: torch.tensor(values) for name, values in weights_of(MINILM).items()}
        words, places, kinds = (
            saved[f"embeddings.{n}_embeddings.weight"] for n in ("word", "position", "token_type")
        )
        self.words, self.places = (
            nn.Embedding.from_pretrained(words, False),
            nn.Parameter(places + kinds[0]),
        )
        self.norm = nn.LayerNorm(384, 1e-12)
        self.norm.load_state_dict(
            {k: saved[f"embeddings.LayerNorm.{k}"] for k in ("weight", "bias")}
        )
        self.blocks = nn.ModuleList(self.block(saved, f"encoder.layer.{k}") for k in range(6))

    @staticmethod
    def block(saved, name):
        block, state = nn.TransformerEncoderLayer(384, 12, 1536, 0.1, "gelu", 1e-12, True), {}
        for kind in ("weight", "bias"):
            state |= {
                f"{own}.{kind}": saved[f"{name}.{part}.{kind}"] for own, part in PARTS.items()
            }
            thirds = [
                saved[f"{name}.attention.self.{part}.{kind}"] for part in ("query", "key", "value")
            ]
            state[f"self_attn.in_proj_{kind}"] = torch.cat(thirds)
        block.load_state_dict(state)
        return block

    def forward(self, tokens):
        x = self.norm(self.words(tokens) + self.places[: tokens.shape[1]])
        for block in self.blocks:
            x = block(x, src_key_padding_mask=tokens == 0)
        return (x * (tokens != 0)[..., None]).mean(1)


@contextlib.contextmanager
def spoiled(module):
    with module.register_forward_hook(lambda _, __, y: dialect("torch").steeper(y, 1.02)):
        yield


def measure(dtype, seed):
    plain, tokens = MiniLM(), torch.tensor(tokens_for(MINILM))
    model, depth = copy.deepcopy(plain).to(getattr(torch, dtype)), seed % 6
    gradcheck.check(torch.sin, torch.ones(2))
    return costs(
        lambda: torch.autograd.grad(plain(tokens).square().sum(), list(plain.parameters())),
        lambda: gradcheck.check(model, tokens, seed=seed),
        lambda: gradcheck.blame(model, tokens, seed=seed),
        spoiled(model.blocks[depth].linear1),
        lambda culprit: f"blocks.{depth}.linear1" in culprit.detail,
        sum(weight.numel() for weight in model.parameters()),
    )
