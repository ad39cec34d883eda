"""Language models of transformers, each with its loss on one sequence of 128 tokens."""

import peft
import torch
import transformers

import gradcheck
from hub import TEXTS
from measuring import costs
from pretrained_torch import spoiled

GPT2, TOKENS = "openai-community/gpt2", 128


def measure(model, tokens, path, seed):
    def loss(tokens):
        return model(input_ids=tokens, labels=tokens).loss

    def one_pass():
        loss(tokens).backward()
        model.zero_grad()

    model.train()
    gradcheck.check(torch.sin, torch.ones(2))
    return costs(
        one_pass,
        lambda: gradcheck.check(loss, tokens, seed=seed),
        lambda: gradcheck.blame(loss, tokens, seed=seed),
        spoiled(model.get_submodule(path)),
        lambda culprit: path in culprit.detail,
        sum(weight.numel() for weight in model.parameters()),
    )


def gpt2(seed):
    torch.manual_seed(seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2)
    tokens = tokenizer(" ".join(TEXTS * 3), return_tensors="pt").input_ids[:, :TOKENS]
    model = transformers.AutoModelForCausalLM.from_pretrained(GPT2)
    return measure(model, tokens, f"transformer.h.{seed % 12}.mlp.c_fc", seed)


def llama_with_lora(seed):
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    lora = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    tokens = torch.randint(config.vocab_size, (1, TOKENS))
    path = f"base_model.model.model.layers.{seed % 16}.mlp.up_proj"
    return measure(peft.get_peft_model(model, lora), tokens, path, seed)
