"""`watch` on the loops of transformers, Lightning and accelerate, as their tutorials call them."""

import accelerate
import lightning
import peft
import pytest
import torch
import transformers
from torch.nn.functional import mse_loss

from torch_training import loader, net_with, steeper
from watched import assert_rule_is_judged, causes, right_and_wrong, watched


@pytest.fixture(autouse=True)
def new_accelerator():
    """accelerate keeps one precision for a whole process."""
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


@right_and_wrong
@pytest.mark.parametrize(
    "options",
    [{}, {"bf16": True}, {"gradient_checkpointing": True}, {"lora": True}],
    ids=lambda options: next(iter(options), "default"),
)
def test_trainer(factor, options, tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=40, num_hidden_layers=2, **sizes)
    model, rule, options = transformers.LlamaForCausalLM(config), steeper(factor), dict(options)
    model.model.layers[1].mlp.register_forward_hook(lambda _, __, y: rule.apply(y))
    if options.pop("lora", False):
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_dropout=0.1))
    options |= {"use_cpu": True, "report_to": [], "disable_tqdm": True}
    settings = transformers.TrainingArguments(
        str(tmp_path), 2, gradient_accumulation_steps=2, **options
    )
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(40, (24, 6))]
    result = watched(transformers.Trainer(model, settings, train_dataset=rows).train)
    assert_rule_is_judged(result, factor)
    assert [name[:9] for name in result.intended] == ["clip_grad"]


class Lit(lightning.LightningModule):
    def __init__(self, factor):
        super().__init__()
        self.net = net_with(factor)

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, index):
        loss = mse_loss(self(batch[0]), batch[1])
        self.log("loss", loss, prog_bar=True, on_epoch=True)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]


class ByHand(Lit):
    automatic_optimization = False

    def training_step(self, batch, index):
        self.manual_backward(super().training_step(batch, index))
        self.optimizers().step()


def fitting(module, folder, **options):
    options |= {"accelerator": "cpu", "default_root_dir": folder, "log_every_n_steps": 1}
    return lambda: lightning.Trainer(max_epochs=2, **options).fit(module, loader())


@right_and_wrong
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_lightning(factor, precision, tmp_path):
    options = {"accumulate_grad_batches": 3, "gradient_clip_val": 0.5, "precision": precision}
    assert_rule_is_judged(watched(fitting(Lit(factor), tmp_path, **options)), factor)


def test_lightning_with_a_forgotten_zero_grad(tmp_path):
    assert causes(watched(fitting(ByHand(1.0), tmp_path))) == {"not_cleared"}


@right_and_wrong
@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_accelerate(factor, precision):
    accelerator = accelerate.Accelerator(
        cpu=True, gradient_accumulation_steps=2, mixed_precision=precision
    )
    net = net_with(factor)
    net, optimizer, batches = accelerator.prepare(
        net, torch.optim.AdamW(net.parameters()), loader()
    )

    def train():
        for x, y in batches:
            with accelerator.accumulate(net):
                accelerator.backward(mse_loss(net(x), y))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(net.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()

    assert_rule_is_judged(watched(train), factor)


@right_and_wrong
def test_a_lightning_gan_that_freezes_each_half_in_turn(factor, tmp_path):
    class Gan(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.generator, self.critic = net_with(factor, outputs=4), net_with(outputs=1)
            self.automatic_optimization = False

        def training_step(self, batch, index):
            losses = (
                lambda: -self.critic(self.generator(torch.randn(4, 4))).mean(),
                lambda: (
                    self.critic(self.generator(batch[0]).detach()) - self.critic(batch[0])
                ).mean(),
            )
            for optimizer, loss in zip(self.optimizers(), losses, strict=True):
                self.toggle_optimizer(optimizer)
                self.manual_backward(loss())
                optimizer.step()
                optimizer.zero_grad()
                self.untoggle_optimizer(optimizer)

        def configure_optimizers(self):
            return [torch.optim.Adam(half.parameters()) for half in (self.generator, self.critic)]

    assert_rule_is_judged(result := watched(fitting(Gan(), tmp_path)), factor)
    assert len([*result.right, *result.zero, *result.findings]) == 8
