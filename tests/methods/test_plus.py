from dataclasses import replace
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.testing import assert_close
from toys import SHAPE, moved, photos, taught, tiny, untrained, weights

from dcs_fscil.core.cache import Cache
from dcs_fscil.core.errors import UserError
from dcs_fscil.core.randomness import seeded, stream
from dcs_fscil.core.settings import RewardSettings
from dcs_fscil.data.protocol import LabelledImages
from dcs_fscil.learner.learner import Learner
from dcs_fscil.methods import worth
from dcs_fscil.methods.arms import method_settings
from dcs_fscil.methods.calibration import BIASES, choose_bias
from dcs_fscil.methods.feature_memory import Classes, FeatureMemory
from dcs_fscil.methods.interface import Setup
from dcs_fscil.methods.plus import Plus, PlusUnguided
from dcs_fscil.methods.pools import Pool
from dcs_fscil.methods.student import matching_weights
from dcs_fscil.methods.worth import NO_SOURCE, UNUSED, Pools

PLUS = {"arms": ["plus"], "training": {"epochs": 8, "batch": 8, "holdout": 2}}
SESSIONS = (photos("abc", 10), photos("defg", 3))
arrivals = st.lists(
    st.tuples(st.integers(0, 2), st.integers(1, 6), st.integers(0, 6)), min_size=1, max_size=8
)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    return tmp_path_factory.mktemp("stages")


@given(arrivals, st.integers(0, 4))
def test_the_memory_equals_the_batch_formulas_however_images_arrive(arrivals, slots):
    memory, random = FeatureMemory(slots), stream(0)
    kept, rest = ([[] for _ in range(3)] for _ in range(2))
    for row, count, keepable in [(0, 1, 0), (1, 1, 1), (2, 2, 0), *arrivals]:
        features = 3 + torch.randn(count, 2, 4, generator=random)
        memory.grow(max(row + 1, len(memory.counts)), 2, 4)
        memory.add(row, features, keepable)
        split = count - min(keepable, count, slots - len(kept[row]))
        rest[row] += features[:split].double()
        kept[row] += features[split:].double()

    means = torch.stack([torch.stack(a + b).mean(0) for a, b in zip(kept, rest, strict=True)])
    deviations = torch.cat([torch.stack(each) - torch.stack(each).mean(0) for each in rest if each])
    scatter = torch.stack([view.T @ view for view in deviations.unbind(1)])
    assert_close(memory.class_means(), means.float())
    assert_close(memory.scatter, scatter.float(), atol=1e-4, rtol=1e-4)
    for row, features in enumerate(kept):
        assert memory.kept[row, : memory.kept_counts[row]].tolist() == [each.tolist() for each in features]

    memory.fit_whitening(shrinkage=0.5)
    for whitening, view in zip(memory.whitening, scatter, strict=True):
        ridge = 0.5 * view.trace() / 4
        metric = ridge * (view + ridge * torch.eye(4)).inverse()
        assert_close(whitening @ whitening.T, metric.float(), atol=1e-4, rtol=1e-4)


def cosine(first, second):
    return float(F.cosine_similarity(first, second, dim=-1).mean())


def log_likelihood(real, kept_counts, few, bias):
    """`real` has each class's features, its kept ones first."""
    total, spared = 0, [c for c, count in enumerate(kept_counts) if count and len(real[c]) > 1]
    for fold in range(max(kept_counts)):
        out = {c: fold % kept_counts[c] for c in spared}
        means = {c: (real[c].sum(0) - real[c][out[c]]) / (len(real[c]) - 1) for c in spared}
        for position, c in enumerate(spared):
            scores = [cosine(real[c][out[c]], means[k]) + bias * few[k] for k in spared]
            total += (20 * torch.tensor(scores, dtype=torch.float64)).log_softmax(0)[position]
    return float(total)


@pytest.mark.parametrize("seed", range(3))
def test_the_bias_is_the_best_of_a_direct_loop(seed):
    sizes, kept_counts, few = [9, 8, 3, 2, 1, 7], [3, 2, 3, 2, 1, 0], [False, False, True, True, True, False]
    with seeded(seed):
        real = [torch.randn(2, 5) + 1.5 * torch.randn(size, 2, 5) for size in sizes]
    kept = [F.pad(each[:n], (0, 0, 0, 0, 0, 3 - n)) for each, n in zip(real, kept_counts, strict=True)]
    means = torch.stack([each.mean(0) for each in real])
    classes = Classes(
        means, torch.tensor(sizes), torch.stack(kept), torch.tensor(kept_counts), torch.tensor(few)
    )
    direct = {
        bias: log_likelihood([each.double() for each in real], kept_counts, few, bias) for bias in BIASES
    }
    assert direct[choose_bias(classes, lambda fold, _: fold.means)] == pytest.approx(max(direct.values()))


def gaussian_pools(seed, error, shots=5):
    """Classes of unit noise, and pools whose centres are wrong by a style and the variance `error`."""
    with seeded(seed):
        truth = torch.randn(30, 1, 1, 48)
        real = truth + torch.randn(30, shots, 1, 48)
        made = truth + 2 + error**0.5 * torch.randn_like(truth) + torch.randn(30, 300, 1, 48)
    sizes = torch.full((30,), shots)
    pools = Pools(torch.arange(30), made, torch.full((30, 300), NO_SOURCE), torch.zeros(30, 300))
    return Classes(real.mean(1), sizes, real, sizes, sizes > 0), pools


def kappa(classes, pools):
    return worth.equivalent_shots(classes, pools, worth.class_variances(classes, pools))


@given(st.integers(0, 99), st.floats(0.3, 2), st.sampled_from([1, 5]))
def test_kappa_is_the_ratio_of_noise_to_error(seed, error, shots):
    assert kappa(*gaussian_pools(seed, error, shots)) == pytest.approx(1 / error, rel=0.55)


def test_padding_counts_for_nothing():
    classes, pools = gaussian_pools(0, 0.5)
    padded = Pools(
        pools.classes,
        F.pad(pools.features, (0, 0, 0, 0, 0, 50), value=99),
        F.pad(pools.sources, (0, 50), value=UNUSED),
        F.pad(pools.other_rewards, (0, 50)),
    )

    def findings(of):
        rewards = worth.pool_rewards(classes, of, RewardSettings(), 16)
        blended = worth.blended_means(classes, of, 2, worth.separated(of, 24))
        scalars = torch.tensor([*worth.pool_evidence(classes, of), kappa(classes, of)])
        return rewards[:, :300], worth.best_of(of, rewards, 0.5).usable.sum(1), blended, scalars

    assert_close(findings(padded), findings(pools), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("shots", [1, 4])
def test_copies_of_the_shots_are_worth_nothing(shots):
    classes, _ = gaussian_pools(0, 0, shots)
    sources = torch.arange(shots).repeat(30, 8)
    with seeded(0):
        made = classes.kept.repeat(1, 8, 1, 1) + 0.3 * torch.randn(30, 8 * shots, 1, 48)
    copies = Pools(torch.arange(30), made, sources, torch.zeros(30, 8 * shots))
    assert kappa(classes, copies) == 0
    assert kappa(classes, replace(copies, sources=torch.full_like(sources, NO_SOURCE))) > 4


@given(st.integers(0, 99), st.integers(2, 12), st.integers(1, 9))
def test_the_matching_weights_maximise_their_objective(seed, count, width):
    *features, prototype = torch.randn(count + 1, 2, width, generator=stream(seed), dtype=torch.float64)
    features = torch.stack(features)
    weights = matching_weights(features, prototype).requires_grad_()
    gap = torch.einsum("n,nvw->vw", weights, features) - prototype
    penalty = count * features.var(0, correction=0).mean() * (weights - 1 / count).square().sum()
    (slopes,) = torch.autograd.grad(gap.square().sum() + penalty, weights)
    assert float(weights.detach().sum()) == pytest.approx(1)
    assert_close(slopes, slopes.mean().expand(count))  # no move that keeps the sum can gain


def gains_from(generator, new, shots, base_pools, arm=Plus, wrong=0.0, seeds=5):
    """For each seed, the points that pools of Gaussian features add to six base classes and `new` ones."""
    count, config, gains = 6 + new, tiny(arms=["plus"], plus={"pool": 64, "kept": 10, "epochs": 0}), []
    setup = Setup(untrained(config), method_settings(Plus, config), 0, Cache())
    labels = torch.arange(count).repeat_interleave(torch.tensor([100] * 6 + [shots] * new))
    for seed in range(seeds):
        with seeded(seed):
            truth = torch.randn(count, 1, 1, 64)
            real, test = (truth + 2.5 * torch.randn(count, 300, 1, 64)).split([100, 200], 1)
            centres = {
                "good": truth + 0.3 * torch.randn_like(truth),
                "noise": torch.zeros_like(truth),
                "any class": truth[torch.randint(count, (count, 64)), 0],
                "wrong": truth.roll(1, 0),
                "wrong when new": torch.cat([truth[:6], truth[6:].roll(1, 0)]),
                "base when new": torch.cat([truth[:6], truth[torch.arange(new) % 6]]),
            }[generator].expand(count, 64, 1, 64)
            others = (torch.arange(count)[:, None] + torch.randint(1, count, (count, 64))) % count
            centres = centres[others, 0].where(torch.rand(count, 64, 1, 1) < wrong, centres)
            made = centres + torch.randn(64) + 2.5 * torch.randn(count, 64, 1, 64)
        features, accuracies = torch.cat([real[:6].flatten(0, 1), real[6:, :shots].flatten(0, 1)]), []
        for rows in ([], range(0 if base_pools else 6, count)):
            pools = {row: Pool(made[row], torch.zeros(64), torch.full((64,), NO_SOURCE)) for row in rows}
            (method := arm(setup)).fit(features, labels, pools)
            right = method.scores(test).argmax(-1) == torch.arange(count)[:, None]
            accuracies.append(100 * right.float().mean())
        gains.append(accuracies[1] - accuracies[0])
    return torch.stack(gains)


@pytest.mark.parametrize("generator", ["noise", "any class", "wrong", "wrong when new", "base when new"])
@pytest.mark.parametrize(("shots", "base_pools"), [*product([1, 5], [True, False])])
def test_a_useless_generator_costs_two_new_classes_nothing_in_any_draw(generator, shots, base_pools):
    assert gains_from(generator, 2, shots, base_pools).min() > -0.5


@pytest.mark.parametrize(
    ("new", "shots", "base_pools"), [(2, 1, True), (2, 5, True), (12, 1, False), (4, 5, False)]
)
def test_a_good_generator_helps_even_one_shot(new, shots, base_pools):
    assert gains_from("good", new, shots, base_pools).mean() > 3


def test_the_rewards_save_most_of_the_gain_when_most_images_are_wrong():
    clean, guided, unguided = (
        gains_from("good", 24, 3, False, arm, wrong, seeds=2).mean()
        for arm, wrong in [(Plus, 0), (Plus, 0.6), (PlusUnguided, 0.6)]
    )
    assert guided > 0.7 * clean and guided > unguided + 0.2 * clean


def test_each_image_names_the_kept_image_that_it_started_from(shared):
    config = tiny(PLUS, generator={"model": "toys:FromImages"})
    method = taught(config, [SESSIONS[0], photos("de", 6)], shared)[0].method  # more shots than are kept
    distances = torch.cdist(method.pool_features.flatten(2), method.memory.kept.flatten(2))
    assert torch.equal(distances.argmin(2), method.pool_sources)
    assert not method.accepted_student()


def test_a_good_generator_moves_only_few_shot_classes_and_a_useless_one_is_ignored(shared):
    good, useless, without = (
        taught(tiny(PLUS, layer), SESSIONS, shared)[0]
        for layer in ({}, {"generator": {"model": "toys:Useless"}}, {"arms": ["plus-nogen"]})
    )
    assert good.method.choice.kappa > 0 and good.method.accepted_student()
    assert (good.method.head != without.method.head).any(1).tolist() == [False] * 3 + [True] * 4
    assert not moved(weights(good.method.classifier), weights(without.method.classifier))
    assert_close(useless.classify(SESSIONS[1].images), without.classify(SESSIONS[1].images), atol=0, rtol=0)


def test_a_student_that_learned_the_wrong_new_classes_is_not_used(shared):
    shots = SESSIONS[1]
    misnamed = LabelledImages(shots.images, (shots.labels + 1) % 4, shots.names)
    plus, without = (
        taught(tiny(PLUS, arms=[arm]), [SESSIONS[0], misnamed], shared)[0] for arm in ("plus", "plus-nogen")
    )
    assert len(plus.method.student.classifier.prototypes) == 7
    assert_close(plus.classify(shots.images), without.classify(shots.images), atol=0, rtol=0)


def test_only_pammd_moves_the_students_head_from_its_trained_rows(shared):
    def is_moved(layer):
        student = taught(tiny(PLUS, layer), SESSIONS, shared)[0].method.accepted_student()
        return not torch.equal(student.head, F.normalize(student.classifier.prototypes, dim=-1))

    assert is_moved({}) and not is_moved({"rewards": {"pammd": 0}})
    assert not is_moved({"arms": ["plus-unguided"]})


def test_a_model_with_a_student_is_saved_whole_and_learns_on(tmp_path, shared):
    learner, later = taught(tiny(PLUS), SESSIONS, shared)[0], photos("h", 3)
    learner.save(tmp_path)
    twin = Learner.load(tmp_path, allow=["toys:ByName"])
    assert twin.method.accepted_student()
    assert_close(twin.classify(later.images), learner.classify(later.images))
    for each in (learner, twin):
        each.learn_session(later)
    assert len(twin.method.student.classifier.prototypes) == 8
    assert not moved(weights(twin.method), weights(learner.method))
    assert_close(twin.classify(later.images), learner.classify(later.images))


def from_folder(folder, pools, shared):
    for name, images in pools.items():
        (folder / name).mkdir()
        for number, image in enumerate(images):
            Image.fromarray(image.permute(1, 2, 0).numpy()).save(folder / name / f"{number}.png")
    return taught(tiny(PLUS, generator={"kind": "folder", "model": str(folder)}), SESSIONS, shared)[0].method


def test_a_folder_may_have_few_images_and_none_of_base_classes(tmp_path, shared):
    pools = {name: photos(name, n, take=1).images for name, n in zip("defg", (1, 4, 6, 9), strict=True)}
    method = from_folder(tmp_path, pools, shared)
    assert method.pool_classes.tolist() == [3, 4, 5, 6]
    assert (method.pool_sources != UNUSED).sum(1).tolist() == [1, 4, 6, 6]
    assert method.head.isfinite().all() and not len(method.student.images)


def test_a_pool_that_lacks_a_class_is_refused(tmp_path, shared):
    with pytest.raises(UserError, match="no folder for 'f', 'g'"):
        from_folder(tmp_path, {name: photos(name, 1).images for name in "de"}, shared)


def test_a_known_class_gets_no_second_pool(shared):
    learner, drawn = taught(tiny(PLUS), [*SESSIONS, photos("ad", 2, take=1)], shared)
    assert [[each.name for each in made] for made in drawn] == [list("abc"), list("defg"), []]
    assert learner.method.memory.sizes.tolist() == [12, 10, 10, 5, 3, 3, 3]


def test_the_state_holds_no_real_image(shared):
    learner, drawn = taught(tiny(PLUS), SESSIONS, shared)
    (images,) = (tensor for tensor in weights(learner.method).values() if tensor.shape[1:] == SHAPE)
    assert torch.equal(images, torch.cat([each.images for made in drawn for each in made]))


def test_a_frozen_backbone_is_not_zoomed():
    config = tiny(arms=["plus-nogen"], model={"backbone": "rival_parts:frozen"}, plus={"zoom": 1.25})
    with pytest.raises(UserError, match="plus.zoom is not for a frozen backbone"):
        taught(config)
