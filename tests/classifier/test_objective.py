"""Mixup and CutMix, against one image at a time."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from toys import in_float32

from dcs_fscil.classifier.base import new_objective
from dcs_fscil.core.randomness import stream
from dcs_fscil.core.settings import ModelSettings, TrainingSettings


@in_float32
@pytest.mark.parametrize("kind", ["mixup", "cutmix"])
def test_a_mixed_image_is_scored_against_both_labels_by_its_shares(kind):
    settings = TrainingSettings(**{kind: 1}, augmentation={"shift": 0, "flip": False})
    objective = new_objective(ModelSettings(backbone="digits-net", crop=8), settings, 3, 0).eval()
    images, labels = torch.rand(3, 3, 8, 8, generator=stream(0)), torch.arange(3)
    draws = torch.zeros(3, objective.draws)
    draws[:, -4:] = torch.tensor([0.25, 0.25, 0.5, 0.75])  # a quarter of the image, at the top; or 3 to 1
    losses, classifier = objective(images, labels, draws), objective.classifier
    for row in range(3):
        mixed = 0.75 * images[row] + 0.25 * images[row - 1]
        if kind == "cutmix":
            mixed = images[row].clone()
            mixed[:, :4, 2:6] = images[row - 1, :, :4, 2:6]
        target = 0.75 * torch.eye(3)[row] + 0.25 * torch.eye(3)[row - 1]
        expected = F.cross_entropy(classifier.logits(classifier.features(mixed[None])), target[None])
        assert_close(losses[row], expected, atol=1e-4, rtol=0)
