import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from toys import in_float32, photos

from dcs_fscil.classifier.features import read_features
from dcs_fscil.classifier.model import Classifier
from dcs_fscil.core.cache import Cache
from dcs_fscil.core.randomness import seeded, stream
from dcs_fscil.core.settings import ModelSettings


def small_classifier(side):
    with seeded("features"):
        return Classifier(ModelSettings(backbone="digits-net", crop=side)).eval()


def cell_means(x, cells):
    """By slicing, for maps whose side divides by `cells`."""
    parts = [cell.mean((2, 3)) for band in x.chunk(cells, 2) for cell in band.chunk(cells, 3)]
    return torch.stack(parts, -1).flatten(1)


@in_float32
@torch.no_grad()
@pytest.mark.parametrize("zoom", [1, 1.5])
def test_early_stages_keep_their_cells_and_both_sizes_count_equally(zoom):
    classifier = small_classifier(16)
    images = torch.randint(256, (3, 3, 16, 16), dtype=torch.uint8, generator=stream("images"))
    found = read_features(classifier, images, Cache(), depth=3, early_grid=2, zoom=zoom)
    sizes = [images / 255, F.interpolate(images / 255, int(16 * zoom), mode="bicubic")]
    for stage, (features, cells) in enumerate(zip(found, (2, 2, 1), strict=True), 1):
        maps = [classifier.backbone.stages[:stage]((x - classifier.mean) / classifier.std) for x in sizes]
        expected = sum(cell_means(x, cells) for x in maps) / 2
        assert_close(features[:, 0].float(), expected, rtol=2e-3, atol=1e-3)


@given(st.integers(1, 5), st.integers(1, 5), st.integers(1, 9), st.floats(1, 4))
def test_zoom_changes_no_shape(depth, grid, early_grid, zoom):
    arguments = small_classifier(8), photos("a", 2).images, Cache(), depth, grid, False, early_grid
    plain, zoomed = read_features(*arguments), read_features(*arguments, zoom)
    assert [each.shape for each in zoomed] == [each.shape for each in plain]


def test_each_reading_has_its_own_cache_entry(tmp_path):
    classifier, images = small_classifier(8), photos("a", 2).images
    for options in ({}, {"zoom": 1.5}, {"early_grid": 2}):
        cached, fresh = (
            read_features(classifier, images, c, 2, **options) for c in (Cache(tmp_path), Cache())
        )
        assert_close(cached, fresh, rtol=0, atol=0)
