"""What a GPU needs of a training step, checked without one; and the recorded step itself, with one."""

import pytest
import torch
from torch.testing import assert_close

from dcs_fscil.classifier.base import new_objective
from dcs_fscil.classifier.contrast import ContrastiveObjective, contrastive_loss
from dcs_fscil.classifier.objective import Objective
from dcs_fscil.classifier.training import Step, backpropagate, train_epoch
from dcs_fscil.core import graphs
from dcs_fscil.core.devices import prepare_process
from dcs_fscil.core.randomness import stream
from dcs_fscil.core.settings import ModelSettings, TrainingSettings
from dcs_fscil.data.protocol import LabelledImages

MODEL = ModelSettings(backbone="digits-net", crop=16, fantasy="rotations2")
CONTRAST = {"global_weight": 0.2, "local_weight": 0.8, "queue": 32, "small_size": 8}
RECIPES = {
    "plain": TrainingSettings(epochs=2, batch=16, warmup=0.2, augmentation={"erase": 0.3}),
    "muon": TrainingSettings(epochs=2, batch=16, muon=0.05),
    "contrast": TrainingSettings(epochs=2, batch=16, contrast=CONTRAST),
}
each_recipe = pytest.mark.parametrize("settings", RECIPES.values(), ids=RECIPES)


def noise(count):
    images = torch.randint(256, (count, 3, 16, 16), dtype=torch.uint8, generator=stream("noise"))
    return LabelledImages(images, torch.arange(count) % 3, ("a", "b", "c"))


def ready(settings):
    objective, data = new_objective(MODEL, settings, 3, 0), noise(16)
    batch = data.images, data.labels, torch.rand(16, objective.draws, generator=stream("draws"))
    backpropagate(objective, *batch)
    assert objective.replayable()
    return objective, batch


@each_recipe
def test_a_replayable_step_reads_no_value_and_keeps_its_tensors(settings):
    objective, batch = ready(settings)
    before = objective.to("meta").state_dict(keep_vars=True)
    assert backpropagate(objective, *(tensor.to("meta") for tensor in batch)).is_meta
    assert all(tensor is before[name] for name, tensor in objective.state_dict(keep_vars=True).items())


def test_a_growing_queue_and_a_subclass_are_not_replayed():
    class Own(Objective):
        pass

    assert not new_objective(MODEL, RECIPES["plain"], 3, 0, Own).replayable()
    assert not new_objective(MODEL, RECIPES["contrast"], 3, 0, ContrastiveObjective).replayable()


def test_the_masked_contrastive_loss_is_the_looked_up_one():
    class Elsewhere(torch.Tensor):
        is_cpu = False

    random = stream("contrast")
    queries, keys, queue = (torch.randn(*size, 4, generator=random) for size in ((3, 6), (6,), (20,)))
    rest = keys, torch.arange(6), queue, torch.arange(20) % 5, 0.5
    masked = contrastive_loss(queries.as_subclass(Elsewhere), *rest)
    assert_close(masked.as_subclass(torch.Tensor), contrastive_loss(queries, *rest))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@each_recipe
def test_a_replayed_step_trains_as_the_usual_one(settings, monkeypatch):
    def trained():
        objective, data = new_objective(MODEL, settings, 3, 0).cuda(), noise(104).to(torch.device("cuda"))
        step = Step(objective, settings, len(data))
        losses = [train_epoch(step, data, epoch % 2, (0,)) for epoch in range(4)]
        return losses, objective.state_dict(), len(step._replayed.recordings)

    prepare_process()
    *replayed, recordings = trained()
    assert recordings == 2
    monkeypatch.setattr(graphs.Replayed, "UNRECORDED", 1000)
    monkeypatch.setattr(graphs, "_stream", lambda name, device: torch.cuda.current_stream())
    assert_close(replayed, list(trained()[:2]), rtol=0, atol=0)
