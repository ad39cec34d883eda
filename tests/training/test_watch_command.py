"""`gradcheck watch`."""

import json
import os
import pty
import subprocess
import sys

import pytest

from commands import python

TRAIN = """
import itertools, sys
assert __name__ == "__main__" and "torch" not in sys.modules
import helper, torch

slope, steps = float(sys.argv[1]), sys.argv[2:]


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, dy):
        return slope * ctx.saved_tensors[0] * dy


torch.manual_seed(0)
layer = torch.nn.Linear(3, 2)
optimizer = torch.optim.Adam(layer.parameters())
for _ in range(int(steps[1])) if steps else itertools.count():
    try:
        optimizer.zero_grad()
        Square.apply(layer(torch.randn(5, 3))).mean().backward()
        optimizer.step()
    except Exception:
        pass
"""
FIT = """
import os, sys
os.environ["KERAS_BACKEND"] = sys.argv[1]
import keras, numpy as np

@keras.ops.custom_gradient
def sloped(x):
    def rule(*args, upstream=None):
        return float(sys.argv[2]) * (args[0] if upstream is None else upstream)

    return x * 1, rule

keras.utils.set_random_seed(0)
layers = keras.layers
stack = [layers.Dense(5, "tanh", kernel_regularizer="l2"), layers.Lambda(sloped, lambda s: s)]
stack += [layers.BatchNormalization(), layers.Dropout(0.2), layers.Dense(2)]
model = keras.Sequential(stack)
model.compile(keras.optimizers.AdamW(global_clipnorm=1.0), "mse")
model.fit(np.random.normal(size=(32, 4)), np.random.normal(size=(32, 2)), 8, verbose=0)
"""


def watch(folder, source, *arguments):
    (folder / "code").mkdir()
    (folder / "code/train.py").write_text(source)
    (folder / "code/helper.py").touch()
    return python("-m", "gradcheck", "watch", *arguments, cwd=folder)


def test_a_wrong_script_exits_with_1_and_writes_a_report(tmp_path):
    ran = watch(tmp_path, TRAIN, "--report", "out", "code/train.py", "2.04")
    assert ran.returncode == 1 and f"'Square' at {tmp_path}/code/train.py:" in ran.stdout, (
        ran.stderr
    )
    (entry,) = json.loads((tmp_path / "out/report.json").read_text())["results"]
    assert (entry["check"], entry["culprits"][0]["name"]) == ("watch", "Square")


def test_a_right_module_exits_with_0_and_keeps_its_own_flags(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "code", prepend=os.pathsep)
    ran = watch(tmp_path, TRAIN, "--skip", "2", "-m", "train", "2", "--skip", "3")
    assert ran.returncode == 0 and "PASS" in ran.stdout, ran.stderr


def test_a_rule_can_be_listed(tmp_path):
    assert watch(tmp_path, TRAIN, "--intended", "Square", "code/train.py", "3").returncode == 0


@pytest.mark.parametrize(
    "source, said",
    [
        (TRAIN, "ended after 1 update,"),
        ("print('no training')", "no optimizer"),
        ("raise SystemExit(0)", "after 0 updates"),
        ("raise SystemExit('no data')", "exited with 'no data'"),
        (
            "def main():\n    1 / 0\nmain()",
            'train.py", line 3, in <module>',
        ),
        ("def (", "SyntaxError"),
    ],
    ids=["ends", "never updates", "exits", "gives up", "crashes", "does not parse"],
)
def test_a_script_with_no_verdict_exits_with_2_and_says_why(tmp_path, source, said):
    ran = watch(tmp_path, source, "code/train.py", "2", "--steps", "1")
    assert (
        ran.returncode == 2
        and said in ran.stderr
        and "runpy" not in ran.stderr
        and "PASS" not in ran.stdout
    ), ran.stderr


@pytest.mark.parametrize("arguments", [[], ["lost.py"], ["-m", "lost"], ["--skip", "-1", "a.py"]])
def test_bad_arguments_exit_with_2(tmp_path, arguments):
    assert watch(tmp_path, "", *arguments).returncode == 2


@pytest.mark.parametrize("backend", ["tensorflow", "torch", "jax"])
@pytest.mark.parametrize("factor", [1.0, 1.02])
def test_fit_on_the_back_end_that_the_script_chooses(tmp_path, with_extras, backend, factor):
    ran = watch(tmp_path, FIT, "code/train.py", backend, str(factor))
    assert ran.returncode == (factor != 1), ran.stdout + ran.stderr[-3000:]
    assert "dense_1/kernel" in ran.stdout and ("train.py:" in ran.stdout) == (factor != 1)


def test_a_terminal_shows_the_progress(tmp_path):
    (tmp_path / "train.py").write_text(TRAIN.replace("helper, ", ""))
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "gradcheck", "watch", "--skip", "2", "train.py", "2"]
    subprocess.run(command, cwd=tmp_path, stderr=theirs, stdout=subprocess.DEVNULL, check=True)
    shown = os.read(ours, 1 << 16)
    os.close(ours), os.close(theirs)
    assert b"update 1 of 2" in shown and b"observing" in shown
