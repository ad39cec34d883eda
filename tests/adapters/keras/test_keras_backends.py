"""Keras's back end is fixed at import, so each one gets a process of its own."""

import json
import shutil
from pathlib import Path

import pytest

from commands import gradcheck_command


@pytest.mark.parametrize("flags", [[], pytest.param(["--slow"], marks=pytest.mark.long)], ids=str)
def test_one_file_runs_under_each_and_the_reports_compare(
    flags, tmp_path, monkeypatch, with_extras
):
    shutil.copy(Path(__file__).with_name("on_any_backend.py"), tmp_path / "test_layers.py")
    for backend in ("tensorflow", "torch", "jax"):
        monkeypatch.setenv("KERAS_BACKEND", backend)
        ran = gradcheck_command("run", "test_layers.py", *flags, "--report", backend, cwd=tmp_path)
        assert ran.returncode == 0, ran.stdout
        results = json.loads((tmp_path / backend / "report.json").read_text())["results"]
        assert {entry["framework"] for entry in results} == {backend}
        compared = gradcheck_command("diff", "tensorflow", backend, cwd=tmp_path)
        assert compared.returncode == 0, compared.stdout
