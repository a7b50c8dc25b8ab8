from unittest.mock import patch

import pytest
import torch
import toys
from torch.testing import assert_close
from toys import SAVC, SESSIONS, in_float32, killed_after_every_write, moved, photos, taught, tiny, weights

from dcs_fscil.core.cosine import unit
from dcs_fscil.core.errors import UserError
from dcs_fscil.core.settings import ARMS
from dcs_fscil.data.protocol import Benchmark, LabelledImages, to_floats
from dcs_fscil.experiment.protocol import run_arm
from dcs_fscil.learner.learner import Learner
from dcs_fscil.methods import dcs as papers

DCS = {"arms": ["dcs"]}
FROM_IMAGES = {"generator": {"model": "toys:FromImages"}}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """One stage folder, as the arms of a run share."""
    return tmp_path_factory.mktemp("stages")


def class_features(learner, data):
    return torch.stack([learner.method.classifier.embed(data.images[rows]) for rows in data.rows_by_class()])


def accuracy(learner):
    test = photos(learner.names, 5, take=9)
    return float((learner.classify(test.images)[1] == test.labels).float().mean())


def summary(drawn):
    """For each class, the number of its images and its reward terms."""
    return {
        each.name: (len(each.images), {key[5:] for key in each.tensors if key.startswith("mean.")})
        for each in drawn
    }


def test_algorithm_1_gives_each_class_its_count_and_rewards(shared):
    old, new = {"pammd", "vm", "csca"}, {"pammd", "vm", "rc"}
    assert [summary(drawn) for drawn in taught(tiny(DCS), SESSIONS, shared)[1]] == [
        dict.fromkeys("abc", (2, old)),
        dict.fromkeys("de", (3, new)) | dict.fromkeys("abc", (1, old)),
        dict.fromkeys("f", (3, new)) | dict.fromkeys("abcde", (1, old)),
    ]
    unguided = taught(tiny(arms=["unguided"]), folder=shared)[1][1]
    assert summary(unguided) == dict.fromkeys("de", (3, set())) | dict.fromkeys("abc", (1, set()))


@in_float32
def test_the_rewards_are_those_of_the_class_itself():
    """With one particle, the last recorded reward is that of the image that was kept."""
    sections = {"sampler": {"particles": 1, "classes_per_batch": 1}, "rewards": {"vm_after": 2}}
    learner, (_, drawn) = taught(tiny(DCS, sections, update={"epochs": 0}))
    base = class_features(learner, SESSIONS[0])[:, :, 0]
    squared_bandwidth = torch.stack([torch.pdist(unit(each[:, None])) for each in base]).square().mean()

    for each, shots in zip(drawn[:2], class_features(learner, SESSIONS[1]), strict=True):
        made = learner.method.classifier.embed(each.images)
        vectors = unit(torch.cat([made, shots.mean(0)[None]]))
        kernel = (-torch.cdist(vectors, vectors).square() / (2 * squared_bandwidth)).exp()
        expected = {
            "pammd": 2 * kernel[:3, 3].mean() - kernel[:3, :3].mean(),
            "vm": -(made.var(0) - shots.var(0)).square().sum(),
        }
        assert_close(
            {term: each.tensors[f"mean.{term}"][2, -1] for term in expected}, expected, atol=0, rtol=0.1
        )


def test_fine_tuning_sees_the_real_and_generated_images_under_their_labels():
    with (
        patch.object(papers, "train", wraps=papers.train) as whole,
        patch.object(papers, "tune_last_stage") as top,
    ):
        learner, drawn = taught(tiny(DCS, training={"holdout": 2}))
    for call, real, made in zip((whole, top), (SESSIONS[0][:24], SESSIONS[1]), drawn, strict=True):
        data = call.call_args.args[1]
        names = [real.names[label] for label in real.labels] + [
            each.name for each in made for _ in each.images
        ]
        assert [learner.names[label] for label in data.labels] == names
        assert torch.equal(data.images, torch.cat([real.images, *(each.images for each in made)]))


@pytest.mark.parametrize("arm", ["ncm", "dcs"])
def test_prototypes_are_class_means_under_the_current_network(arm):
    learner, _ = taught(tiny(arms=[arm]), SESSIONS[:1])
    expected = torch.cat([class_features(learner, data).mean(1) for data in SESSIONS[:2]])
    with patch.object(papers, "tune_last_stage"):
        learner.learn_session(SESSIONS[1])
    assert_close(learner.method.classifier.prototypes, expected, atol=2e-3, rtol=0.02)


def test_the_base_session_tunes_everything_and_later_ones_the_head_and_last_stage(shared):
    learner, _ = taught(tiny(DCS, update={"stage_rate": 1}), SESSIONS[:1], shared)
    classifier = learner.method.classifier
    untuned = taught(tiny(arms=["ncm"]), SESSIONS[:1], shared)[0].method.classifier
    before = weights(classifier)
    assert moved(weights(untuned), before) == before.keys() - {"mean", "std"}

    learner.learn_session(SESSIONS[1])
    classifier = learner.method.classifier
    last_stage = dict(classifier.backbone.stages[2].named_parameters("backbone.stages.2"))
    assert moved(before, weights(classifier)) == {"prototypes", *last_stage}
    assert not torch.equal(classifier.prototypes[:3], before["prototypes"])


@pytest.mark.parametrize("arm", [arm for arm in ARMS if arm not in ("class-name", "plus-names")])
def test_every_arm_learns_on_a_savc_base_model(arm, shared, precision):
    config = tiny(SAVC, arms=[arm], training={"epochs": 6, "batch": 8, "holdout": 2})
    learner, _ = taught(config, folder=shared)
    assert accuracy(learner) > 0.7
    vectors = learner.method.class_vectors()
    assert (arm == "ranpac" or len(vectors) == 5) and learner.method.classifier.views == 2


def test_savc_moves_the_key_encoder_and_keeps_old_prototypes(shared):
    learner, _ = taught(tiny(SAVC, arms=["savc"]), SESSIONS[:1], shared)
    objective = learner.method.objective
    keys, old = weights(objective.contrast.key_encoder), objective.classifier.prototypes.clone()
    learner.learn_session(SESSIONS[1])
    objective = learner.method.objective
    assert moved(keys, weights(objective.contrast.key_encoder))
    assert torch.equal(objective.classifier.prototypes[:3], old)
    assert objective.contrast.queue_labels[-12:].tolist() == [6, 7, 8, 9] * 3


def test_savc_without_contrast_is_refused_before_training(tmp_path):
    with pytest.raises(UserError, match="training.contrast.global_weight"):
        taught(tiny(arms=["savc"]), folder=tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("base", [2, 0])
def test_an_unconditional_generator_starts_from_real_images_and_later_from_generated_ones(base, shared):
    learner, drawn = taught(tiny(DCS, FROM_IMAGES, counts={"base": base}), SESSIONS, shared)
    remembered = {}
    for data, made in zip(SESSIONS, drawn, strict=True):
        real = {name: data.images[rows] for name, rows in zip(data.names, data.rows_by_class(), strict=True)}
        for each in made:
            starts = real[each.name] if each.name in real else remembered[each.name]
            gaps = (to_floats(each.images)[:, None] - to_floats(starts)).abs().mean((2, 3, 4))
            assert gaps.amin(1).min() > 0 and gaps.amin(1).max() < toys.SPREAD / 3
            remembered.setdefault(each.name, each.images)
    assert torch.equal(learner.method.memory, torch.cat(list(remembered.values())))


def test_with_no_base_images_the_base_model_is_not_tuned(shared):
    untuned = taught(tiny(arms=["ncm"]), SESSIONS[:1], shared)[0].method.classifier
    for generator in ({}, FROM_IMAGES):
        learner, _ = taught(tiny(DCS, generator, counts={"base": 0}), SESSIONS[:1], shared)
        assert not moved(weights(untuned), weights(learner.method.classifier))


def test_a_generator_that_knows_names_leaves_no_image_in_the_learner(shared):
    assert not len(taught(tiny(DCS), folder=shared)[0].method.memory)


def test_a_users_reward_steers_each_class_by_its_name(shared):
    plain, steered = (
        taught(tiny(DCS, counts={"base": 0}, rewards={"custom": custom}), folder=shared)[1][1]
        for custom in (None, "toys:brightness")
    )
    brighter = {a.name for a, b in zip(steered, plain, strict=True) if a.images.sum() > b.images.sum()}
    assert brighter == {"d"}


@in_float32
def test_a_known_class_takes_more_images_exactly():
    more = photos("xb", 3, take=1)
    learner, _ = taught(tiny(arms=["ncm"]), [SESSIONS[0], more])
    features = torch.cat([class_features(learner, data)[1] for data in (SESSIONS[0], more)]).half().double()
    method = learner.method
    assert learner.names == ("a", "b", "c", "x") and method.counts.tolist() == [10, 13, 10, 3]
    assert_close(method.classifier.prototypes[1].double(), features.mean(0), atol=1e-4, rtol=1e-3)
    assert_close(method.squares[1].double() / 12, features.var(0), atol=1e-6, rtol=1e-2)


@pytest.mark.parametrize("arm", ["ncm", "dcs", "savc", "plus"])
def test_a_single_class_and_classes_of_one_image_can_be_learned(arm, shared):
    config = tiny(SAVC, arms=[arm], rewards={"vm_after": 1})
    learner, _ = taught(config, [photos("a", 2)], shared)
    assert learner.classify(photos("z", 1).images)[0].tolist() == [1]
    for data in (photos("b", 1), photos("ac", 1, take=1)):
        learner.learn_session(data)
    assert all(tensor.isfinite().all() for tensor in weights(learner.method).values())
    assert learner.classify(photos("b", 1).images)[1].tolist() == [1]


@pytest.mark.parametrize("arm", ["dcs", "savc", "plus"])
def test_neither_test_images_nor_later_sessions_change_a_weight(arm):
    def states(last, take):
        learner, seen = (
            Learner(tiny(SAVC, arms=[arm], training={"epochs": 1}, counts={"new": 1, "base": 1})),
            [],
        )

        def learn_and_note(data):
            session = Learner.learn_session(learner, data)
            seen.append(weights(learner.method))
            return session

        test = photos("abcdef", 2, take)
        learner.learn_session = learn_and_note
        run_arm(learner, Benchmark((*SESSIONS[:2], last), test[test.labels.argsort()]), None)
        return seen

    pairs = zip(states(SESSIONS[2], take=1), states(photos("f", 3, take=1), take=2), strict=True)
    assert [bool(moved(*pair)) for pair in pairs] == [False, False, True]


@pytest.mark.parametrize("layer", [DCS | FROM_IMAGES, SAVC | {"arms": ["savc"]}, {"arms": ["plus"]}])
def test_a_learner_stopped_after_every_write_equals_an_unbroken_one(tmp_path, layer):
    config, sessions = tiny(layer, counts={"base": 1, "new": 2}), [photos("ab", 4), photos("c", 2)]
    (resumed, _), kills = killed_after_every_write(lambda: taught(config, sessions, tmp_path))
    assert kills >= 5 and not moved(weights(resumed.method), weights(taught(config, sessions)[0].method))


FEW = [photos("ab", 4), photos("c", 2)]
CHANGES = {
    "dcs": [
        {"seeds": [1]},
        {"model": {"scale": 8}},
        {"training": {"augmentation": {"flip": True}}},
        {"rewards": {"csca": 3}},
        {"rewards": {"rc": 3}},
        {"counts": {"base": 1}},
        {"counts": {"old": 2}},
        {"update": {"rate": 0.02}},
        {"update": {"stage_rate": 0.5}},
        [photos("ab", 4, take=1), FEW[1]],
        [FEW[0], photos("c", 2, take=1)],
        [FEW[0], LabelledImages(FEW[1].images, FEW[1].labels, ("b",))],
    ],
    "savc": [{"savc": {"rate": 0.01}}, {"training": {"contrast": {"temperature": 0.2}}}],
    "plus": [
        {"plus": {"pool": 3}},
        {"plus": {"mirror": False}},
        {"plus": {"kept": 1}},
        {"generator": {"steps": 4}},
    ],
}


@pytest.mark.parametrize(("arm", "change"), [(arm, change) for arm in CHANGES for change in CHANGES[arm]])
def test_changed_settings_or_images_never_reuse_a_stale_stage(arm, change, shared):
    def state(layer, sessions, folder):
        config = tiny(SAVC if arm == "savc" else {}, {"counts": {"new": 1}}, layer, arms=[arm])
        return weights(taught(config, sessions, folder)[0].method)

    changed = (change, FEW) if isinstance(change, dict) else ({}, change)
    stale, fresh = state({}, FEW, shared), state(*changed, None)
    assert moved(stale, fresh) and not moved(state(*changed, shared), fresh)


@pytest.mark.parametrize(
    ("layer", "setting"),
    [
        (
            DCS | {"update": {"rate": 1e30, "stage_rate": 1, "epochs": 3}, "counts": {"base": 0}},
            "update.rate",
        ),
        (SAVC | {"arms": ["savc"], "savc": {"rate": 1e30, "epochs": 3}}, "savc.rate"),
    ],
)
def test_diverging_fine_tuning_names_its_setting_and_undoes_the_session(layer, setting, shared):
    learner, _ = taught(tiny(layer), SESSIONS[:1], shared)
    before = weights(learner.method)
    with pytest.raises(UserError, match=f"diverged in fine-tuning.*Lower {setting}"):
        learner.learn_session(SESSIONS[1])
    assert not moved(before, weights(learner.method))


def test_an_interrupted_session_leaves_no_trace_in_the_next():
    config = tiny(DCS, counts={"base": 0})
    learner, _ = taught(config, SESSIONS[:1])
    # A notebook keeps the traceback, and with it the graph of the step that was interrupted.
    with (
        patch("dcs_fscil.classifier.tuning.descend", side_effect=toys.Killed),
        pytest.raises(toys.Killed) as held,
    ):
        learner.learn_session(SESSIONS[1])
    learner.learn_session(SESSIONS[2])
    assert held.traceback
    assert not moved(weights(learner.method), weights(taught(config, SESSIONS[::2])[0].method))
