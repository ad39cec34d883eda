"""Tiny random models of transformers, peft and diffusers, called as their tutorials call them."""

import copy

import pytest
import torch

import gradcheck

REASON = "`make field` installs it"
transformers = pytest.importorskip("transformers", reason=REASON)
peft = pytest.importorskip("peft", reason=REASON)
diffusers = pytest.importorskip("diffusers", reason=REASON)

SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "vocab_size": 64}


class Steeper(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, dy):
        return 1.02 * dy


def padded_text():
    ids, mask = torch.randint(3, 64, (2, 8)), torch.ones(2, 8, dtype=torch.int64)
    ids[1, 5:] = mask[1, 5:] = 0
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    return transformers.BatchEncoding(batch)


def decoder():
    config = transformers.LlamaConfig(**SIZES, num_key_value_heads=1)
    return transformers.LlamaForCausalLM(config), padded_text(), "model.layers.0.mlp.up_proj"


def encoder():
    model = transformers.BertForMaskedLM(transformers.BertConfig(**SIZES))
    return model, padded_text(), "bert.encoder.layer.1.intermediate.dense"


def encoder_decoder():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
    config = transformers.T5Config(vocab_size=64, decoder_start_token_id=0, **sizes)
    model = transformers.T5ForConditionalGeneration(config)
    return model, padded_text(), "decoder.block.0.layer.1.EncDecAttention.v"


def mixture_of_experts():
    config = transformers.MixtralConfig(**SIZES, num_key_value_heads=1, num_local_experts=4)
    return transformers.MixtralForCausalLM(config), padded_text(), "model.layers.0.self_attn.o_proj"


def vision():
    config = transformers.ViTConfig(**SIZES, image_size=16, patch_size=4)
    batch = {"pixel_values": torch.randn(2, 3, 16, 16), "labels": torch.tensor([0, 1])}
    model = transformers.ViTForImageClassification(config)
    return model, batch, "vit.embeddings.patch_embeddings.projection"


def lora():
    base, batch, _ = decoder()
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", r=2, lora_dropout=0.1))
    return model, batch, "base_model.model.model.layers.1.self_attn.v_proj.lora_B.default"


def unet():
    model = diffusers.UNet2DModel(
        block_out_channels=(8, 16),
        layers_per_block=1,
        norm_num_groups=4,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )
    batch = {"sample": torch.randn(2, 3, 8, 8), "timestep": torch.tensor([3, 500])}
    return model, batch, "mid_block.resnets.0.conv1"


MODELS = [decoder, encoder, encoder_decoder, mixture_of_experts, vision, lora, unet]


def built(make, dtype):
    model, batch, part = make()
    batch.update(
        {key: value.to(dtype) for key, value in batch.items() if value.is_floating_point()}
    )
    return model.to(dtype), batch, part


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("make", MODELS)
def test_it_passes_with_every_weight_and_is_left_as_it_was(make, dtype):
    model, batch, _ = built(make, dtype)
    before = copy.deepcopy(model.state_dict())
    result = gradcheck.assert_gradients(model, batch)
    trainable = {name for name, weight in model.named_parameters() if weight.requires_grad}
    assert trainable <= {*result.right, *result.zero} and result.rounding is not None
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("make", MODELS)
def test_blame_names_a_fault_of_two_percent(make, dtype):
    model, batch, part = built(make, dtype)
    model.get_submodule(part).register_forward_hook(lambda _, __, y: Steeper.apply(y))
    (culprit,) = gradcheck.blame(model, batch).culprits
    assert (culprit.name, culprit.cause) == ("Steeper", "scale") and part in culprit.detail


@pytest.mark.parametrize("is_filled", [False, True])
def test_a_cache_of_keys_and_values_as_an_argument(is_filled):
    model, batch, _ = decoder()
    cache, ids = transformers.DynamicCache(config=model.config), batch.input_ids
    if is_filled:
        with torch.no_grad():
            model(ids[:, :5], past_key_values=cache)
    result = gradcheck.assert_gradients(model, {"input_ids": ids[:, 5:], "past_key_values": cache})
    assert ("past_key_values.layers[0].keys" in result.right) == is_filled
    assert cache.get_seq_length() == (5 if is_filled else 0)


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("is_reentrant, verdict", [(False, "pass"), (True, "fail")])
def test_checkpointing_behind_frozen_embeddings(is_reentrant, verdict):
    model, batch, _ = decoder()
    model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    model.disable_input_require_grads()
    model.get_input_embeddings().requires_grad_(False)
    assert gradcheck.check(model, batch).verdict == verdict


def test_wrt_and_intended_take_the_parts_of_a_model():
    model, batch, _ = decoder()
    result = gradcheck.assert_gradients(model, batch, wrt=["model.layers.1.mlp"])
    assert [name.split(".")[-2] for name in result.right] == ["gate_proj", "up_proj", "down_proj"]
    assert gradcheck.assert_gradients(model, batch, intended=[model.model.layers[0].mlp]).intended


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_batch_that_is_padded_on_the_left(attention):
    config = transformers.LlamaConfig(**SIZES, attn_implementation=attention)
    model, batch = transformers.LlamaForCausalLM(config), padded_text()
    batch = {name: tensor.flip(1) for name, tensor in batch.items()}
    assert gradcheck.check(model, batch)
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, y: Steeper.apply(y))
    assert [culprit.name for culprit in gradcheck.blame(model, batch).culprits] == ["Steeper"]
