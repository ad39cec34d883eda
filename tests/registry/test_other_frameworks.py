"""Ops of all three frameworks in one file, and in one report."""

import json

from commands import gradcheck_command, write_module

OPS = """
    import jax, torch

    SPECS = {"inputs": [gradcheck.array((2, 3))], "examples": 4}
    gradcheck.register(tf.sin, name="in_tensorflow", backends="eager", contexts=[], **SPECS)
    gradcheck.register(torch.nn.Linear(3, 2), dtypes=["float64", "bfloat16"], **SPECS)
    gradcheck.register(lambda dtype: torch.nn.LayerNorm(3, dtype=dtype), name="made", **SPECS)
    gradcheck.register(jax.nn.softmax, reference=lambda x: torch.softmax(x, -1), order=2, **SPECS)

    @gradcheck.register(framework="torch", intended=["stop_gradient"], **SPECS)
    def straight_through(x):
        return x + (x.round() - x).detach()

    @gradcheck.register(framework="jax", dtypes="float32", **SPECS)
    def cut(x):
        return x * jax.lax.stop_gradient(x)
"""


def test_each_takes_its_own_framework_and_backends(tmp_path, with_extras):
    write_module(tmp_path / "ops.py", OPS)
    ran = gradcheck_command("run", "ops.py", "--report", "out", cwd=tmp_path)
    report = json.loads((tmp_path / "out/report.json").read_text())
    results = report["results"]
    assert ran.returncode == 1 and {e["op"] for e in results if e["verdict"] != "pass"} == {
        "cut"
    }, ran.stdout
    settings = {(entry["framework"], entry["backend"]) for entry in results}
    assert settings == {
        ("tensorflow", "eager"),
        ("torch", "eager"),
        ("jax", "eager"),
        ("jax", "jit"),
    }
    assert {"tensorflow", "torch", "jax"} <= report["environment"].keys()
    assert any(
        entry["intended"] == ["stop_gradient"] and entry["rounding"] is not None
        for entry in results
    )
