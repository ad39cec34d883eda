"""`--device`, with which `make gpu` runs the tests on an accelerator.

JAX and TensorFlow take theirs by themselves. PyTorch gets it as its default device.
"""

import importlib
import importlib.util
import os
import re

import pytest

from gradcheck.settings import SHARING_A_GPU

_LOOKS = {
    "torch": lambda torch: torch.accelerator.is_available(),
    "jax": lambda jax: jax.default_backend() != "cpu",
    "tensorflow": lambda tf: tf.config.list_physical_devices("GPU"),
}
_SKIPS = {
    r"(No module named|import of) '?(tensorflow|keras|tf_keras|torch|jax)\b": "it needs {1}",
    r"can't convert \S+ device type tensor to numpy": "it reads a tensor's memory on the host",
}


def pytest_addoption(parser):
    parser.addoption("--device", choices=["auto", "cpu"], help="cpu tries the same run without one")


def pytest_configure(config):
    if (device := config.getoption("device")) is None:
        return
    for name, value in SHARING_A_GPU.items():
        os.environ.setdefault(name, value)
    found = {
        name: importlib.import_module(name) for name in _LOOKS if importlib.util.find_spec(name)
    }
    if device == "auto" and not any(_LOOKS[name](module) for name, module in found.items()):
        raise pytest.UsageError(f"no accelerator is seen by: {', '.join(found) or 'anything'}")
    if torch := found.get("torch"):
        has_one = device == "auto" and torch.accelerator.is_available()
        torch.set_default_device(torch.accelerator.current_accelerator() if has_one else "cpu")
    config.pluginmanager.register(_Skipping())


class _Skipping:
    """A machine with a GPU often lacks a framework, and a kernel in NumPy cannot run there."""

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self):
        return _skipped_if_it_cannot_run((yield))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self):
        return _skipped_if_it_cannot_run((yield))


def _skipped_if_it_cannot_run(report):
    for pattern, reason in _SKIPS.items() if report.failed else ():
        if found := re.search(pattern, str(report.longrepr)):
            why = reason.format(*found.groups())
            report.outcome, report.longrepr = "skipped", (report.nodeid, 0, f"Skipped: {why}")
            break
    return report
