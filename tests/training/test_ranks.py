"""Two gloo processes on loopback, under torchrun."""

import json
import os
import socket
from pathlib import Path

import pytest

from commands import python

TESTS = Path(__file__).parent
EXPECTED = {
    "plain": ["pass"],
    "wrong rule": ["fail", "Steeper"],
    "unused weights allowed": ["pass"],
    "past the wrapper": ["fail", "not_synchronised"],
    "never synchronised": ["fail", "not_synchronised"],
    "gather": ["pass"],
    "gather, wrong rule": ["fail", "Steeper"],
    "own gather": ["pass"],
    "own wrong gather": ["fail", "GatherLayer"],
    "gather with no gradient": ["fail", "all_gather"],
    "whole loss on each rank": ["pass"],
}
SCRIPT = """
import torch, torch.distributed as dist
from on_two_ranks import step_with

dist.init_process_group("gloo")
try:
    step = step_with(factor={factor})
    while True:
        step(torch.randn(6, 4))
finally:
    dist.destroy_process_group()
"""


@pytest.fixture
def torchrun(tmp_path, monkeypatch):
    folders = [os.environ["PYTHONPATH"], TESTS, TESTS.parent / "corpus"]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, folders)))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_nameindex()[0][1])
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--rdzv-backend", "c10d"]
    launcher += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    return lambda *arguments: python(*launcher, *arguments, cwd=tmp_path)


def test_both_ranks_reach_the_right_verdicts(torchrun, tmp_path):
    ran = torchrun(TESTS / "on_two_ranks.py")
    assert ran.returncode == 0, ran.stderr[-3000:]
    first, second = (json.loads((tmp_path / f"rank{k}.json").read_text()) for k in range(2))
    assert "torchrun" in first.pop("alone")[1] and first == second
    for check in ("watched", "checked"):
        assert {name: first[f"{name}, {check}"] for name in EXPECTED} == EXPECTED
        assert first[f"split, {check}"][0] == "refused"
        assert "pipeline" in first[f"pipeline, {check}"][1] and "FSDP" in first[f"fsdp, {check}"][1]


@pytest.mark.parametrize("factor, word", [(1.0, "PASS"), (1.02, "Steeper")])
def test_the_command(torchrun, tmp_path, factor, word):
    (tmp_path / "train.py").write_text(SCRIPT.format(factor=factor))
    ran = torchrun("-m", "gradcheck", "watch", "train.py")
    assert bool(ran.returncode) == (factor != 1) and ran.stdout.count(word) == 1, ran.stderr[-3000:]
