"""Whole models in float32 and training mode: every weight and input, with no option set."""

import pytest

import gradcheck

from .models import MODELS


@pytest.mark.parametrize("name", ["ResNet50", "MobileNetV2", "transformer"])
def test_in_training(name):
    model, x = MODELS[name]()
    result = gradcheck.assert_gradients(model, x, kwargs={"training": True})
    assert result.resolution <= 1e-3
