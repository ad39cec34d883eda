"""Set-up for the project's own tests."""

import random

import numpy as np
import pytest

import gradcheck

pytest_plugins = ["pytester"]

gradcheck.use_logical_cpus(2)  # before any test module runs an op


def seed_weights():
    # Keras seeds its initializers from `random`. TensorFlow's global seed stays unset, as in most
    # programs: with it set, ops that have no seed of their own behave differently.
    random.seed(0)
    np.random.seed(0)


def pytest_collectstart():
    seed_weights()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    seed_weights()
