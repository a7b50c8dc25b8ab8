"""The fast approximation of DINOv2, against the exact network."""

import pickle

import pytest
import torch
import torch.nn.functional as F
import transformers

from dcs_fscil.classifier.dinov2 import Dinov2, FastDinov2, has_integer_kernels
from dcs_fscil.classifier.loading import load_backbone
from dcs_fscil.classifier.model import Classifier
from dcs_fscil.core.errors import UserError
from dcs_fscil.core.randomness import seeded, stream
from dcs_fscil.core.settings import ModelSettings

pytestmark = pytest.mark.skipif(not has_integer_kernels(), reason="the approximation needs an x86 CPU")
IMAGES = torch.randn(5, 3, 56, 56, generator=stream(0))


@pytest.fixture(scope="module")
def networks():
    config = transformers.Dinov2Config(hidden_size=64, num_attention_heads=2, image_size=56)
    with seeded("tiny"):
        weights = transformers.Dinov2Model(config).state_dict()
        weights = {name: tensor + 0.03 * torch.randn_like(tensor) for name, tensor in weights.items()}
    return [kind(config.to_dict(), weights).requires_grad_(False) for kind in (Dinov2, FastDinov2)]


def test_it_is_far_closer_to_the_exact_feature_than_another_photo_is(networks):
    exact, fast = (F.normalize(network(IMAGES)) for network in networks)
    assert 0 < (fast - exact).norm(dim=1).max() < torch.pdist(exact).min() / 3


def test_a_feature_depends_on_neither_batch_nor_threads_and_survives_pickling(networks):
    fast, threads = networks[1], torch.get_num_threads()
    alone = torch.cat([fast(image[None]) for image in IMAGES])
    torch.set_num_threads(3)
    try:
        assert torch.equal(fast(IMAGES.flip(0)).flip(0), alone) and torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(pickle.loads(pickle.dumps(fast))(IMAGES), alone)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dinov2")
    config = transformers.Dinov2Config(hidden_size=64, num_attention_heads=2, image_size=56)
    with seeded("tiny"):
        transformers.Dinov2Model(config).save_pretrained(folder)
    transformers.BitImageProcessor().save_pretrained(folder)
    return f"transformers:{folder}"


def test_the_setting_approximates_any_dinov2_and_refuses_other_backbones(saved):
    exact, fast = (
        load_backbone(ModelSettings(backbone=saved, crop=56, approximate=choice))(IMAGES)
        for choice in (None, True)
    )
    assert not exact.equal(fast) and F.cosine_similarity(exact, fast).min() > 0.98
    with pytest.raises(UserError, match="needs a DINOv2"):
        load_backbone(ModelSettings(approximate=True))


@pytest.mark.parametrize("threads", [2, 3, 16])
def test_a_full_batch_gives_every_thread_as_many_images(saved, threads, monkeypatch):
    classifier = Classifier(ModelSettings(backbone=saved, input_size=266, approximate=True))
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    images = torch.zeros(500, 3, 32, 32, dtype=torch.uint8)
    (sizes,) = classifier.map(lambda batch: (torch.tensor([len(batch)]),), images)
    assert sizes.sum() == 500 and sizes[0] % threads == 0
