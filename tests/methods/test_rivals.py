"""TEEN, FeCAM, RanPAC, FACT and NC-FSCIL, against their equations in float64."""

import math
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import mahalanobis
from sklearn.linear_model import Ridge
from torch.testing import assert_close
from toys import SESSIONS, in_float32, moved, photos, taught, tiny, weights

from dcs_fscil.classifier.features import read_features
from dcs_fscil.core.errors import UserError
from dcs_fscil.core.randomness import seeded, stream
from dcs_fscil.core.settings import FecamSettings
from dcs_fscil.data.protocol import to_floats
from dcs_fscil.experiment.config import configure
from dcs_fscil.learner.learner import Learner
from dcs_fscil.methods import fact, nc_fscil
from dcs_fscil.methods.arms import arm_of
from dcs_fscil.methods.fecam import shrunk_correlation
from dcs_fscil.methods.ranpac import ridge_head, with_rows

RIVALS = ["teen", "fecam", "ranpac", "fact", "nc-fscil"]
VIEWS = {"model": {"fantasy": "rotations2"}}
FROZEN = {"model": {"backbone": "rival_parts:frozen"}, "nc_fscil": {"base_steps": 30}}
# A class of one image, and then more images of a base class and of a novel one.
UNEVEN = (*SESSIONS[:2], photos("f", 1), photos("be", 2, take=1))
TEST = photos("abcdef", 3, take=9)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    return tmp_path_factory.mktemp("stages")


def everything(learner):
    """The features in float64, and the labels, of all images in `UNEVEN`."""
    features = torch.cat([learner.method.features(data.images) for data in UNEVEN]).double()
    names = [data.names[label] for data in UNEVEN for label in data.labels]
    return features, torch.tensor([learner.names.index(name) for name in names])


def direction(vector):
    return vector / vector.norm()


def cross_entropy(logits, label, without=None):
    return math.log(sum(math.exp(z) for k, z in enumerate(logits) if k != without)) - logits[label]


def base_model(arm, *layers):
    config = tiny(VIEWS, *layers)
    return arm_of(config, arm).new_objective(config.model, 3, 0, torch.device("cpu")).eval()


def test_teen_calibrates_each_view_of_the_novel_means(shared):
    learner, _ = taught(tiny(VIEWS, arms=["teen"], teen={"shift": 0.3, "sharpness": 5}), UNEVEN, shared)
    features, labels = everything(learner)
    test, expected = learner.method.encode(TEST.images), torch.zeros(len(TEST), 6).double()
    for view in range(2):
        means = [direction(features[labels == row, view].mean(0)) for row in range(6)]
        for row, mean in enumerate(means):
            if row >= 3:
                borrowed = sum(math.exp(5 * mean @ base) * base for base in means[:3])
                mean = direction(0.7 * mean + 0.3 * direction(borrowed))
            expected[:, row] += F.normalize(test[:, view].double()) @ mean / 2
    assert_close(learner.method.scores(test), expected.float())


@pytest.mark.parametrize("backbone", [{}, FROZEN])
def test_fecam_is_the_mahalanobis_distance_of_all_images_so_far(backbone, shared):
    config = tiny(VIEWS, backbone, arms=["fecam"], fecam={"shrinkage": 2, "off_diagonal": 0.25})
    learner, _ = taught(config, UNEVEN, shared)
    features, labels = everything(learner)
    test, expected = learner.method.encode(TEST.images), np.zeros((len(TEST), 6))

    def root(x):
        return torch.copysign(x.abs().sqrt(), x).double()

    for row, view in np.ndindex(6, 2):
        members = features[labels == row, view]
        correlation = eye = np.eye(members.shape[1])
        if len(members) > 1:
            cov = np.cov(root(members).numpy().T)
            shrunk = cov + 2 * cov[eye == 1].mean() * eye + 0.5 * cov[eye == 0].mean() * (1 - eye)
            correlation = shrunk / np.sqrt(np.outer(shrunk.diagonal(), shrunk.diagonal()))
        mean, inverse = direction(root(members.mean(0))), np.linalg.inv(correlation)
        for image, point in enumerate(test[:, view]):
            expected[image, row] += (1 - mahalanobis(direction(root(point)), mean, inverse) ** 2 / 2) / 2
    assert_close(learner.method.scores(test), torch.tensor(expected).float(), atol=1e-4, rtol=1e-4)


@given(
    st.integers(1, 6), st.integers(1, 8), st.sampled_from(["free", "centred", "equal"]), st.integers(0, 99)
)
def test_fecam_can_invert_any_class(count, width, kind, seed):
    """Layer norm leaves features that sum to a constant, and then the mean covariance cancels a direction."""
    points = torch.randn(count, width, generator=stream(seed))
    points = {"free": points, "centred": points - points.mean(1, True), "equal": points[:, [0] * width]}[kind]
    deviations = points - points.mean(0)
    correlation = shrunk_correlation(deviations.T @ deviations, FecamSettings())
    assert_close(correlation.diagonal(), torch.ones(width).double())
    assert torch.linalg.eigvalsh(correlation).min() > 1e-7


@given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.integers(1, 12), st.integers(0, 99))
def test_ranpac_gives_the_same_head_however_the_rows_arrive(sizes, width, seed):
    inputs = torch.randn(sum(sizes), width, generator=stream(seed))
    targets = F.one_hot(torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes)))
    root, factor = torch.zeros(0, width), torch.zeros(0, 0).double()
    for session, rows in enumerate(torch.cat([inputs, targets], 1).split(sizes)):
        root, factor = with_rows(root, factor, rows[:, : width + session + 1])
        head, factor = ridge_head(root, factor, width, 0.5)
    stock = Ridge(0.5, fit_intercept=False).fit(inputs.double(), targets).coef_.reshape(len(sizes), width)
    assert_close(head, torch.tensor(stock).float().T, atol=1e-4, rtol=0)
    assert len(root) <= min(sum(sizes), 1.25 * (width + len(sizes)))


def test_ranpac_chooses_its_ridge_on_base_images_and_fits_all_images(shared):
    ridges = (1e5, 10.0, 1e3)
    learner, _ = taught(tiny(VIEWS, arms=["ranpac"], ranpac={"ridges": ridges}), UNEVEN, shared)
    method, (features, labels) = learner.method, everything(learner)

    def lifted(features):
        return (features.flatten(1).double() @ method.projection.double()).clamp(min=0).numpy()

    inputs, targets = lifted(features), F.one_hot(labels).numpy()

    def predicted(ridge, count, rows):
        return Ridge(ridge, fit_intercept=False).fit(inputs[:count], targets[:count]).predict(rows)

    best = min(ridges, key=lambda ridge: ((predicted(ridge, 24, inputs[24:30]) - targets[24:30]) ** 2).sum())
    assert method.ridge == best != ridges[0]
    test = method.encode(TEST.images)
    expected = torch.tensor(predicted(best, len(inputs), lifted(test))).float()
    assert_close(method.scores(test), expected, atol=1e-3, rtol=0)


@in_float32
def test_the_loss_of_fact():
    objective = base_model("fact", {"fact": {"virtual": 2, "balance": 0.3}})
    classifier, labels = objective.classifier, torch.tensor([0, 0, 1, 2])
    images, shares = to_floats(SESSIONS[0].images[[0, 3, 1, 2]]), torch.tensor([0.1, 0.4, 0.7, 0.9])
    with patch.object(fact.Beta, "sample", lambda self, shape: shares.view(shape)):
        losses = objective(images, labels, torch.full((4, objective.draws), 0.5))

    rows = torch.cat([classifier.prototypes, objective.virtual]).detach().flatten(0, 1).double()
    early, late, expected = classifier.backbone.stages[:2], classifier.backbone.stages[2], torch.zeros(4)

    def logits(hidden):
        return (16 * F.cosine_similarity(late(hidden).mean((2, 3)).double(), rows)).tolist()

    for image, view in np.ndindex(4, 2):
        own, other = (early(classifier.inputs(images[[at]])[[view]]) for at in (image, image - 1))
        z, label = logits(own), 2 * int(labels[image]) + view
        further = cross_entropy(z, 6 + np.argmax(z[6:]), without=label)
        if labels[image] != labels[image - 1]:
            mixed = logits(shares[image] * own + (1 - shares[image]) * other)
            virtual = 6 + np.argmax(mixed[6:])
            further += cross_entropy(mixed, virtual) + cross_entropy(mixed, np.argmax(mixed[:6]), virtual)
        expected[image] += (cross_entropy(z[:6], label) + 0.3 * further) / 2
    assert_close(losses, expected, atol=1e-4, rtol=0)


def test_fact_mixes_its_two_distributions(shared):
    method = taught(tiny(arms=["fact"], fact={"eta": 0.4}), folder=shared)[0].method
    test = method.encode(TEST.images)
    x, w, p = (F.normalize(t[:, 0].double()) for t in (test, method.prototypes, method.objective.virtual))
    expected = 0.6 * (16 * x @ w.T).softmax(1) + 0.4 * sum((x @ v).outer(w @ v) for v in p).softmax(1)
    assert_close((16 * method.scores(test)).softmax(1), expected.float())


@in_float32
def test_the_loss_of_nc_fscil():
    objective = base_model("nc-fscil", {"nc_fscil": {"classes": 4, "width": 1, "weight": 3}})
    images, kept = to_floats(SESSIONS[0].images[:3]), torch.ones(3, 1, 8, 8)
    kept[0], kept[1, :, :4, :4] = 0.3, 0
    with patch.object(nc_fscil, "kept_pixels", lambda *_: kept):
        losses = objective(images, torch.arange(3), torch.full((3, objective.draws), 0.5))

    frame, expected = objective.head.frame, torch.zeros(3)
    assert_close(frame @ frame.T, (8 * torch.eye(8) - 1) / 7)
    for image, share in enumerate((0.3, 0.75, 1)):
        mixed = kept[image] * images[image] + (1 - kept[image]) * images[image - 1]
        for view, z in enumerate(objective.head.projector(objective.classifier.features(mixed[None])[0])):
            for label, weight in ((image, share), ((image - 1) % 3, 1 - share)):
                expected[image] += 3 * weight * (direction(z) @ frame[2 * label + view] - 1) ** 2 / 4
    assert_close(losses, expected, atol=1e-4, rtol=0)


def test_images_are_blended_and_cut_in_the_shares_that_were_asked_for():
    with seeded("masks"):
        kept = nc_fscil.kept_pixels(torch.rand(4000, 5), 16, 0.2, 0.5).flatten(1)
    blended, cut = ((kept > 0) & (kept < 1)).all(1), (kept == 0).any(1)
    assert_close(torch.stack([blended, cut]).float().mean(1), torch.tensor([0.2, 0.5]), atol=0.03, rtol=0)


def test_nc_fscil_tunes_only_its_projector_on_the_shots_and_the_earlier_means(shared):
    learner, _ = taught(tiny(arms=["nc-fscil"], nc_fscil={"steps": [3, 4]}), SESSIONS[:1], shared)
    before = weights(learner.method.objective)
    with patch.object(nc_fscil, "tune_once", wraps=nc_fscil.tune_once) as tune:
        for data in UNEVEN[1:]:
            learner.learn_session(data)
    assert [call.args[7] for call in tune.call_args_list] == [3, 4, 4]

    features, labels = everything(learner)
    means = torch.stack([features[labels == row].mean(0) for row in range(6)])
    assert_close(tune.call_args.args[3], torch.cat([means, features[-4:]]).float())
    assert tune.call_args.args[4].tolist() == [0, 1, 2, 3, 4, 5, 1, 4, 1, 4]
    projector = dict(learner.method.objective.head.projector.named_parameters("head.projector"))
    assert moved(before, weights(learner.method.objective)) == {"classifier.prototypes", *projector}


def test_nc_fscil_goes_beyond_the_expected_classes_until_it_has_no_direction_left():
    learner, _ = taught(
        tiny(FROZEN, arms=["nc-fscil"], nc_fscil={"classes": 3, "width": 5, "steps": [100], "rate": 0.02})
    )
    test = photos("abcde", 3, take=9)
    assert torch.equal(learner.classify(test.images)[1], test.labels)
    with pytest.raises(UserError, match="room for 5 classes, not 6.*nc_fscil.classes"):
        learner.learn_session(SESSIONS[2])
    assert learner.names == tuple("abcde")


@pytest.mark.parametrize("arm", [arm for arm in RIVALS if arm != "fact"])
def test_a_frozen_backbone_learns_uneven_sessions_and_is_saved(arm, tmp_path):
    learner, _ = taught(tiny(VIEWS, FROZEN, arms=[arm]), UNEVEN)
    learner.save(tmp_path)
    scores, rows = Learner.load(tmp_path, allow=["rival_parts:frozen"]).classify(TEST.images)
    assert torch.equal(rows, TEST.labels) and torch.equal(scores, learner.classify(TEST.images)[0])


@pytest.mark.parametrize("choice", [{"arms": ["fact"]}, {"arms": ["ncm"], "training": {"objective": "fact"}}])
def test_fact_refuses_a_frozen_backbone(choice):
    with pytest.raises(UserError, match="FACT is a way to train the backbone"):
        taught(tiny(FROZEN, choice))


@pytest.mark.parametrize("lender", ["fact", "nc-fscil"])
@pytest.mark.parametrize("arm", ["ncm", "dcs", "plus"])
def test_any_arm_runs_on_a_borrowed_base_model(arm, lender, shared):
    training = {"epochs": 6, "batch": 8, "holdout": 2, "objective": lender}
    own, borrowed = (taught(tiny(arms=[name], training=training), folder=shared)[0] for name in (lender, arm))
    assert type(borrowed.method.objective) is type(own.method.objective)
    assert borrowed.known.history[0] == own.known.history[0]
    test = photos("abcde", 5, take=9)
    assert (borrowed.classify(test.images)[1] == test.labels).float().mean() > 0.8


def test_the_settings_of_later_sessions_do_not_train_another_base_model():
    changed = {"fact": {"eta": 0.5}, "nc_fscil": {"rate": 1, "steps": [1], "base_steps": 1}}
    for arm in ("fact", "nc-fscil"):
        learners = [Learner(tiny(layer, arms=[arm], training={"epochs": 0})) for layer in ({}, changed)]
        for learner in learners:
            learner.train_base(SESSIONS[0])
        assert learners[0].known.history == learners[1].known.history


@pytest.mark.parametrize("arm", ["nc-fscil", "rival_parts:Variant"])
def test_a_name_with_a_hyphen_finds_its_section(arm):
    config = configure("digits", None, {"arms": arm, "nc_fscil.steps": "7,8"})
    assert arm_of(config, arm).settings.steps == (7, 8)
    with pytest.raises(UserError, match="nc_fscil.steps"):
        configure("digits", None, {"arms": arm, "nc-fscil.steps": "7"})


@pytest.mark.parametrize("arm", [arm for arm in RIVALS if arm != "fact"])
def test_a_frozen_backbone_reads_each_image_once(arm):
    learner = Learner(tiny(FROZEN, {"arms": [arm]}))
    with patch("dcs_fscil.methods.interface.read_features", wraps=read_features) as read:
        for data in SESSIONS:
            learner.learn_session(data)
    assert sum(len(call.args[1]) for call in read.call_args_list) == sum(map(len, SESSIONS))
