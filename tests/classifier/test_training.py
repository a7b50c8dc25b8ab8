import copy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from toys import SAVC, in_float32, killed_after_every_write, moved, photos, tiny, untrained, weights

from dcs_fscil.classifier.training import epoch_sides, rate_factor, shuffled_batches, train
from dcs_fscil.classifier.tuning import tune_last_stage
from dcs_fscil.core.cache import Cache
from dcs_fscil.core.errors import UserError
from dcs_fscil.core.randomness import stream
from dcs_fscil.core.settings import TrainingSettings
from dcs_fscil.data.protocol import to_floats

DATA = photos("abc", 8)
CONTRASTED = {"training": {"contrast": {"global_weight": 0.2, "queue": 20}}}
LADDER = {
    "cross-entropy": {},
    "contrast": CONTRASTED,
    "fantasy": CONTRASTED | {"model": {"fantasy": "rotations2"}},
    "multi-crop": SAVC,
}


def trained(config, path=None):
    objective = untrained(config)
    return objective, train(objective, DATA, (0,), Cache(path))


@pytest.mark.parametrize("rung", LADDER)
def test_each_rung_of_the_ladder_learns(rung, precision):
    objective, losses = trained(
        tiny(LADDER[rung], training={"epochs": 10, "batch": 6})
    )  # until batch norm settles
    classifier, test = objective.classifier, photos("abc", 8, take=1)
    assert losses[-1] < losses[0]
    assert torch.equal(classifier.logits(classifier.embed(test.images)).argmax(1), test.labels)


@in_float32
def test_training_crops_the_large_copies():
    """Doubled pixels average back to the images, so copies of them train as the images do."""
    config, rows = tiny(training={"epochs": 2, "augmentation": {"shift": 0}}), torch.arange(len(DATA))
    copies = DATA.images.repeat_interleave(2, 2).repeat_interleave(2, 3).flip(0)
    blank = replace(DATA, images=torch.zeros_like(DATA.images), large=(copies, rows.flip(0)))
    assert train(untrained(config), blank, (0,), Cache()) == pytest.approx(trained(config)[1], rel=1e-3)


@in_float32
def test_the_trainer_and_the_fine_tuning_equal_plain_pytorch_loops():
    config = tiny(training={"epochs": 3, "batch": len(DATA), "nesterov": True, "decay": 0.01})
    model = untrained(config).classifier

    def plain_loop(groups):
        optimizer = torch.optim.SGD(groups, lr=0.02, momentum=0.9, nesterov=True, weight_decay=0.01)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 3)
        for _ in range(3):
            features = model.backbone((to_floats(DATA.images) - model.mean) / model.std)
            optimizer.zero_grad()
            cosines = torch.cosine_similarity(features[:, None], model.prototypes[:, 0], dim=-1)
            F.cross_entropy(16 * cosines, DATA.labels).backward()
            optimizer.step()
            schedule.step()

    plain_loop(model.parameters())
    assert_close(weights(trained(config)[0].classifier), weights(model), atol=1e-4, rtol=1e-4)

    ours = copy.deepcopy(model.eval())
    tune_last_stage(ours, DATA, config.training, 0.5, stream(0))
    lengths = model.prototypes.detach().norm(dim=-1, keepdim=True)
    model.prototypes.data /= lengths  # the head is tuned at unit length
    plain_loop(
        [{"params": [model.prototypes]}, {"params": model.backbone.stages[-1].parameters(), "lr": 0.01}]
    )
    model.prototypes.data = lengths * F.normalize(model.prototypes.data, dim=-1)
    assert_close(weights(ours), weights(model))


@pytest.mark.parametrize("layer", [{}, {"training": {"momentum": 0}}, SAVC])
def test_training_stopped_after_every_epoch_equals_an_unbroken_run(tmp_path, layer):
    config = tiny(layer, training={"epochs": 3, "warmup": 0.2, "augmentation": {"shift": 1, "flip": True}})
    unbroken, losses = trained(config)
    (resumed, resumed_losses), kills = killed_after_every_write(lambda: trained(config, tmp_path / "stage"))
    assert kills == 3 and resumed_losses == losses
    assert not moved(weights(unbroken), weights(resumed))


def test_divergence_stops_with_its_cause_and_is_not_saved(tmp_path):
    with pytest.raises(UserError, match="diverged in epoch 1.*Lower training.rate"):
        trained(tiny(training={"rate": 1e30}), tmp_path / "stage")
    assert not list(tmp_path.iterdir())


def test_milestones_are_pytorchs():
    settings = TrainingSettings(epochs=6, milestones=(2, 5))
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5])
    for epoch in range(6):
        assert rate_factor(epoch + 0.5, settings) == pytest.approx(schedule.get_last_lr()[0])
        optimizer.step()
        schedule.step()


def test_the_rate_rises_and_then_falls():
    settings = TrainingSettings(epochs=10, warmup=0.2)
    assert [rate_factor(epoch, settings) for epoch in (0, 1, 2, 6, 10)] == pytest.approx([0, 0.5, 1, 0.5, 0])


@given(st.integers(2, 300), st.integers(2, 130))
def test_an_epoch_has_every_image_once_and_no_batch_of_one(count, batch):
    *full, last = shuffled_batches(count, batch, stream(0))
    assert sorted(torch.cat([*full, last]).tolist()) == list(range(count))
    assert all(len(rows) == batch for rows in full) and 2 <= len(last) < 2 * batch


@given(st.lists(st.integers(4, 31), max_size=4, unique=True), st.integers(1, 40))
def test_the_sides_share_the_epochs_in_order_and_end_at_the_full_one(early, epochs):
    sides = epoch_sides(32, TrainingSettings(epochs=epochs, early_sides=sorted(early)))
    counts = [sides.count(side) for side in (*early, 32)]
    assert sides == sorted(sides) and sides[-1] == 32
    assert sum(counts) == epochs and max(counts) - min(counts) <= 1


@pytest.mark.parametrize("layer", [{}, CONTRASTED])
def test_early_epochs_see_smaller_images_also_after_a_stop(tmp_path, layer):
    def interrupt(epoch, loss):
        raise KeyboardInterrupt

    config = tiny(layer, training={"epochs": 3, "batch": 24, "early_sides": [4, 6]})
    unbroken, resumed, seen = untrained(config), untrained(config), []
    with unbroken.classifier.backbone.stages.register_forward_pre_hook(
        lambda _, x: seen.append(x[0].shape[3])
    ):
        train(unbroken, DATA, (0,), Cache())
    assert list(dict.fromkeys(seen)) == [4, 6, 8]
    with pytest.raises(KeyboardInterrupt):
        train(untrained(config), DATA, (0,), Cache(tmp_path), on_epoch=interrupt)
    train(resumed, DATA, (0,), Cache(tmp_path))
    assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("side", [3, 9])
def test_an_early_side_that_is_too_small_or_too_large_is_refused(side):
    with pytest.raises(UserError, match=f"training.early_sides must be from 4 to 8 px, not {side}"):
        untrained(tiny(training={"early_sides": [side]}))


def test_quick_net_learns_with_its_whitening_filters_fixed(precision):
    model = {"backbone": "quick-net", "options": {"width": "64"}}
    objective = untrained(tiny(model=model, training={"epochs": 10, "batch": 6, "muon": 0.05}))
    classifier, test = objective.classifier, photos("abc", 8, take=1)
    filters = classifier.backbone.stages[0][0].filters.clone()
    train(objective, DATA, (0,), Cache())
    assert (classifier.logits(classifier.embed(test.images)).argmax(1) == test.labels).float().mean() > 0.9
    assert torch.equal(classifier.backbone.stages[0][0].filters, filters)
