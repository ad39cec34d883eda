"""Set-up for the project's own tests."""

import importlib.util
import os
import random
import shutil
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest

import gradcheck

if "PYTEST_XDIST_WORKER" in os.environ:  # idle threads would spin on the other worker's core
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# Triton reads this at its import, which PyTorch's compiler may bring about long before its tests.
if not any(map(shutil.which, ["nvidia-smi", "rocm-smi"])):
    os.environ.setdefault("TRITON_INTERPRET", "1")

pytest_plugins = ["pytester", "costs", "accelerator"]

if importlib.util.find_spec("tensorflow"):  # a machine with a GPU often has the others alone
    gradcheck.use_logical_cpus(2)  # before any test module runs an op


def seed_weights():
    # Keras seeds its initializers from `random`. TensorFlow's global seed stays unset, as in most
    # programs: with it set, ops that have no seed of their own behave differently.
    random.seed(0)
    np.random.seed(0)
    if torch := sys.modules.get("torch"):  # only the tests that need it import it
        torch.manual_seed(0)


def pytest_collectstart():
    seed_weights()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        sample = item.get_closest_marker("one_in")
        if sample and zlib.crc32(item.name.encode()) % sample.args[0]:
            item.add_marker("long")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    seed_weights()


@pytest.fixture(scope="session", autouse=True)
def without_extras():
    """New processes lack JAX and SciPy, as after a plain install. Keras would import both."""
    with pytest.MonkeyPatch.context() as patch:
        hiding = Path(__file__).parent / "tests/without_extras"
        patch.setenv("PYTHONPATH", str(hiding), prepend=os.pathsep)
        yield


@pytest.fixture
def with_extras(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.environ["PYTHONPATH"].partition(os.pathsep)[2])
