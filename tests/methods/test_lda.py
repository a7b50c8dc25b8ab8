import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from dcs_fscil.classifier.base import new_objective
from dcs_fscil.core.cache import Cache
from dcs_fscil.core.randomness import stream
from dcs_fscil.core.settings import ModelSettings, TrainingSettings
from dcs_fscil.learner.confidence import calibrate
from dcs_fscil.learner.refitting import fitted, fitter
from dcs_fscil.methods.interface import Setup
from dcs_fscil.methods.lda import Discriminant, directions
from dcs_fscil.methods.pools import Pool

BLANK = Discriminant(
    Setup(new_objective(ModelSettings(backbone="digits-net"), TrainingSettings(), 0, 0), None, 0, Cache())
)
CENTRES = 1 + 0.35 * torch.randn(6, 64, generator=stream(0))


def photos(sizes, seed=1, spreads=0.8):
    labels = torch.repeat_interleave(torch.tensor(sizes))
    return CENTRES[labels] + spreads * torch.randn(len(labels), 64, generator=stream(seed)), labels


def accuracy(scores, labels):
    return float((scores.argmax(1) == labels).float().mean())


def test_with_many_photos_it_is_as_good_as_linear_discriminant_analysis():
    spreads = torch.tensor([4.0] * 8 + [0.5] * 56)
    (x, y), (new, truth) = photos([300] * 4, 1, spreads), photos([300] * 4, 2, spreads)
    stock = LinearDiscriminantAnalysis().fit(directions(x), y).score(directions(new), truth)
    method = fitted(BLANK, x, y, {})
    means = accuracy(directions(new) @ method.class_vectors().T, truth)
    assert means + 0.2 < stock < accuracy(method.scores(new), truth) + 0.01


def test_sessions_add_up_to_one_fit():
    x, y = photos([9, 5, 1])
    parts = fitted(BLANK, x[:4], y[:4], {})
    parts.fit(x[4:], y[4:], {})
    torch.testing.assert_close(parts.scores(x), fitted(BLANK, x, y, {}).scores(x))


def test_a_burst_counts_as_one_photo():
    x, y = photos([12, 1])
    burst = (
        torch.cat([x, x[-1] + 0.01 * torch.randn(9, 64, generator=stream(3))]),
        torch.cat([y, y[-1:].repeat(9)]),
    )
    torch.testing.assert_close(
        fitted(BLANK, *burst, {}).scores(x), fitted(BLANK, x, y, {}).scores(x), atol=5e-3, rtol=0
    )


def test_a_good_pool_helps_and_an_unrelated_one_does_little():
    (x, y), (new, truth) = photos([2] * 6), photos([200] * 6, 2)
    good = photos([30] * 6, 3)[0].view(6, 30, 64)
    unrelated = torch.randn(6, 1, 64, generator=stream(4)) + 0.1 * good

    def with_pools(pools):
        pools = {row: Pool(each, torch.zeros(30), torch.full((30,), -1)) for row, each in enumerate(pools)}
        return accuracy(fitted(BLANK, x, y, pools).scores(new), truth)

    assert with_pools(good) - 0.1 > with_pools([]) == pytest.approx(with_pools(unrelated), abs=0.1)


@given(
    sizes=st.lists(st.integers(1, 13), min_size=1, max_size=6),
    spread=st.sampled_from([0, 1e-4, 0.8]),
    dead=st.integers(0, 64),
)
def test_any_shape_gives_finite_probabilities(sizes, spread, dead):
    x, y = photos(sizes, spreads=spread)
    x[:, :dead] = 0
    fit = fitter(BLANK, {})
    sure = calibrate(fit, x, y)
    assert sure.logits(x, fit(x, y)(x)).softmax(1).isfinite().all() and np.isfinite(sure.threshold)


@pytest.mark.parametrize("spread", [0.8, 1.6])
def test_scores_are_calibrated(spread):
    """Over several folders, since the 240 photos of one tell its accuracy only to within about 0.03."""
    (new, truth), fit, gaps = photos([500] * 6, 2, spread), fitter(BLANK, {}), torch.zeros(11)
    for x, y in (photos([40] * 6, take, spread) for take in range(1, 12, 2)):
        scores, answers = calibrate(fit, x, y).logits(new, fit(x, y)(new)).softmax(1).max(1)
        gaps.index_add_(0, (10 * scores).long(), scores - (answers == truth).float())
    assert gaps.abs().sum() / (6 * len(truth)) < 0.05


def test_one_photo_a_class_tells_unknown_photos_where_all_features_are_alike():
    """As a ResNet's are: strangers share the positive mean, and the known classes share more."""
    theme, *classes = torch.randn(7, 512, generator=stream(0))
    noise = torch.randn(3, 600, 512, generator=stream(1))
    own = (theme + 0.5 * torch.stack(classes).repeat(100, 1) + 0.5 * noise[0]).relu()
    strangers = (0.5 * theme + noise[1]).relu()
    confidence = calibrate(lambda x, y: pytest.fail("nothing can be left out"), own[:6], torch.arange(6))
    assert (
        confidence.is_known(own[6:]).float().mean()
        > 0.9
        > 0.1
        > confidence.is_known(strangers).float().mean()
    )
