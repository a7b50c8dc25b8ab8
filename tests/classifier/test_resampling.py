import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.testing import assert_close

from dcs_fscil.classifier.model import Classifier
from dcs_fscil.classifier.resampling import lanczos
from dcs_fscil.core.randomness import stream
from dcs_fscil.core.settings import ModelSettings


def noise(*shape):
    return torch.rand(shape, generator=stream("resampling"))


def by_pillow(plane, size):
    resized = Image.fromarray(plane.numpy()).resize((size, size), Image.Resampling.LANCZOS)
    return torch.from_numpy(np.array(resized)).clamp(0, 1)


@given(st.integers(1, 40), st.integers(1, 90))
def test_enlarging_and_shrinking_agree_with_pillow(side, size):
    plane = noise(side, side)
    assert_close(lanczos(plane, size), by_pillow(plane, size), rtol=0, atol=2e-5)


def test_mixed_precision_changes_no_pixel():
    images = noise(2, 3, 8, 8)
    with torch.autocast("cpu", torch.bfloat16):
        found = lanczos(images, 30)
    assert_close(found, lanczos(images, 30), rtol=0, atol=0)


def test_the_gradient_agrees_with_finite_differences():
    images = (0.4 + 0.2 * noise(1, 1, 4, 4)).double().requires_grad_()
    assert torch.autograd.gradcheck(lambda x: lanczos(x, 9), images)


def test_the_classifier_resizes_its_central_crop():
    settings = ModelSettings(backbone="digits-net", crop=8, input_size=20, resampling="lanczos")
    images = noise(2, 3, 12, 12)
    assert_close(Classifier(settings).centre(images)[1, 2], by_pillow(images[1, 2, 2:10, 2:10], 20))
