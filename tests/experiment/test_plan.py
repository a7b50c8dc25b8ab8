import json
import subprocess
import sys

import pytest
import torch
from fake_hub import fake_hub
from hypothesis import given
from hypothesis import strategies as st

from dcs_fscil.core.settings import Config, GeneratorSettings
from dcs_fscil.diffusion.cost import count_flops, unguided_flops
from dcs_fscil.diffusion.loading import load_generator
from dcs_fscil.diffusion.stand_ins import DDPM
from dcs_fscil.experiment.plan import image_count, plan
from dcs_fscil.methods.arms import arm_of

CUB = {"name": "cub200", "base_classes": 100, "ways": 10, "size": 256}
DIGITS = {"name": "digits", "split": "seeded", "base_classes": 6, "ways": 2}
FONTS = {"kind": "fonts"}


def image_flops(config, arm):
    return plan(config, "cifar100").arms[arm].flops_per_image


@pytest.mark.parametrize(
    ("data", "images"), [({"name": "cifar100"}, 9200), ({"name": "mini-imagenet"}, 9200), (CUB, 20500)]
)
def test_the_paper_s_runs_are_planned_without_the_network(tmp_path, data, images):
    with fake_hub(tmp_path, lambda request: pytest.fail(f"asked for {request.url}")):
        cost = plan(Config(data=data), "paper")
    arms = json.loads(json.dumps(cost.as_json()))["arms"]
    assert [arms[arm]["images"] for arm in ("ncm", "unguided", "dcs")] == [0, images, images]
    assert f"{images:,}" in str(cost) and f"{images:,}" in cost._repr_markdown_()


def test_stable_diffusion_s_flops_agree_with_a_count_by_hand():
    width, patches, tokens = 1536, 32**2, 32**2 + 333
    joint = 2 * 12 * width**2 * tokens + 4 * tokens**2 * width
    second_attention = 2 * 4 * width**2 * patches + 4 * patches**2 * width
    two_more_steps = image_flops(Config(generator={"steps": 12}), "unguided") - image_flops(
        Config(), "unguided"
    )
    assert two_more_steps == pytest.approx(2 * 2 * (24 * joint + 13 * second_attention), rel=0.01)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=6), st.tuples(*[st.integers(0, 9)] * 3))
def test_image_count_equals_a_walk_through_the_sessions(classes, counts):
    base, new, old = counts
    expected, seen = base * classes[0], classes[0]
    for added in classes[1:]:
        expected, seen = expected + new * added + old * seen, seen + added
    config = Config(counts={"base": base, "new": new, "old": old})
    assert image_count(config, arm_of(config, "dcs"), [(count, 0) for count in classes]) == expected


def test_the_pool_is_paid_for_once_a_seed():
    config = Config(
        arms=["plus", "plus-unguided", "plus-nogen"], seeds=[0, 1, 2], data=DIGITS, generator=FONTS
    )
    cost = plan(config, "digits")
    assert [arm.images for arm in cost.arms.values()] == [10 * config.plus.pool, 10 * config.plus.pool, 0]
    assert cost.flops["generation"] == 3 * cost.arms["plus"].flops > 0


def test_training_flops_agree_with_resnet20_s_published_size():
    cost = plan(Config(arms=["ncm"], model={"backbone": "resnet20"}), "ncm")
    assert cost.flops["base training"] == pytest.approx(50 * 30_000 * 3 * 2 * 40.8e6, rel=0.01)


def test_an_epoch_at_half_the_side_costs_a_quarter():
    cost = plan(Config(arms=["ncm"], model={"backbone": "resnet20"}, training={"early_sides": [16]}), "ncm")
    assert cost.flops["base training"] == pytest.approx((25 + 25 / 4) * 30_000 * 3 * 2 * 40.8e6, rel=0.01)


def test_each_distinct_base_model_is_paid_for():
    def training(**settings):
        return plan(Config(model={"backbone": "resnet20"}, generator=FONTS, **settings), "").flops[
            "base training"
        ]

    one = training(arms=["ncm"])
    assert training(arms=["ncm", "dcs"]) == training(arms=["ncm", "plus"], training={"holdout": 10}) == one
    assert training(arms=["ncm", "plus"]) == 2 * one


def test_what_cannot_be_known_is_not_guessed():
    foreign = plan(Config(generator={"kind": "custom", "model": "mine:load"}), "cifar100")
    assert foreign.arms["dcs"].images == 9200
    assert foreign.arms["dcs"].flops is foreign.flops["generation"] is foreign.memory["generation"] is None
    folder = plan(Config(data={"name": "folder", "split": "seeded"}, generator=FONTS), "folder")
    assert folder.arms["dcs"].images is None and "unknown" in str(folder)


def test_the_font_generator_is_counted_without_diffusers():
    script = (
        "import sys; from dcs_fscil.experiment import checks, plan;"
        "assert plan.plan(plan.Config(generator={'kind': 'fonts'}), '').arms['dcs'].flops > 0;"
        "assert not {'diffusers', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_ddpm_s_stand_in_costs_what_the_real_model_does(hub):
    settings = GeneratorSettings(kind="ddpm", model=DDPM)
    real = load_generator(settings, [], torch.device("cpu"))
    expected = unguided_flops(count_flops(real, "any"), real.schedule)
    assert image_flops(Config(generator=settings), "unguided") == expected
