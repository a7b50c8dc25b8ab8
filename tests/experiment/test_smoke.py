"""`--smoke` on every preset that needs data. (`digits` is run by the tests of installing.)"""

import pytest
from stand_ins import write_cub
from tiny_models import save_tiny_sd3
from tiny_runs import write_benchmark

from dcs_fscil import run
from dcs_fscil.experiment.config import configure
from dcs_fscil.report.results import Run

slow = pytest.mark.slow
FOLDERS = {"cifar100": "cifar-100-python", "mini-imagenet": "miniimagenet"}
# The presets' own networks and image sizes are for a GPU. These keep the rest within a minute of a CPU.
LIGHTER = {"model.weights": None, "data.train_limit": 2, "data.test_limit": 1, "training.batch": 32}
LIGHTEST = LIGHTER | {"model.input_size": 32, "training.contrast.small_size": 24}


def real(data_root, dataset):
    if not (data_root / FOLDERS[dataset]).is_dir():
        pytest.skip(f"needs {FOLDERS[dataset]} in DCS_FSCIL_DATA")
    return data_root


def root_for(dataset, request, tmp_path):
    if dataset == "cub200":
        return write_cub(tmp_path / "data")
    return real(request.getfixturevalue("data_root"), dataset)


def smoke(preset, tmp_path, data, settings=None, **options):
    run(preset, tmp_path / "run", data=data, settings=settings, smoke=True, **options)
    finished = Run.open(tmp_path / "run")
    assert finished.results.smoke and "Smoke run" in str(finished)
    assert (finished.folder / "figures/accuracy.png").exists()
    return finished.results


@pytest.mark.parametrize(
    ("preset", "classes", "settings"),
    [
        (
            "cifar100",
            [60, 5],
            LIGHTER | {"arms": "dcs", "sampler.chunk": 32, "sampler.classes_per_batch": 16},
        ),
        pytest.param("mini-imagenet", [60, 5], LIGHTEST, marks=slow),
        pytest.param("cub200", [100, 10], LIGHTEST, marks=slow),
    ],
    ids=["cifar100", "mini-imagenet", "cub200"],
)
def test_the_paper_s_presets_with_a_tiny_stable_diffusion(request, tmp_path, preset, classes, settings):
    data = root_for(preset, request, tmp_path)
    generator = {"generator.model": str(save_tiny_sd3(tmp_path / "sd3")), "generator.size": 32}
    results = smoke(preset, tmp_path, data, settings | generator)
    dcs, (base, new) = results.runs[-1], classes
    assert results.session_classes == classes and (dcs.arm, dcs.generated) == ("dcs", 2 * base + 2 * new)
    assert dcs.generation.term_means.keys() == {"pammd", "vm", "rc", "csca"} and dcs.generation.removed == 0


@slow
@pytest.mark.parametrize("dataset", ["cifar100", "mini-imagenet", "cub200"])
def test_savc_s_presets(request, tmp_path, dataset):
    fewer = {"data.train_limit": 1} if dataset == "mini-imagenet" else {}  # each image has twelve views
    settings = {} if dataset == "cifar100" else LIGHTEST | fewer
    ncm, savc = smoke(f"savc-{dataset}", tmp_path, root_for(dataset, request, tmp_path), settings).runs
    assert (ncm.arm, savc.arm) == ("ncm", "savc") and len(
        list(tmp_path.glob("run/stages/base/*.safetensors"))
    ) == 1


@slow
def test_cifar100_cpu(tmp_path, data_root, hub):
    results = smoke(
        "cifar100-cpu", tmp_path, real(data_root, "cifar100"), {"counts.base": 0, "counts.old": 0}
    )
    assert tuple(each.arm for each in results.runs) == configure("cifar100-cpu").arms and results.reduced
    assert all(each.generation.judge.classes == 65 for each in results.runs if each.generated)


@slow
def test_folder(tmp_path, hub):
    results = smoke("folder", tmp_path, write_benchmark(tmp_path / "data"), {"device": "cpu"})
    assert results.session_classes == [3, 2] and "dinov2" in results.pretraining["backbone"]
    assert all(each.accuracy[-1] > 20 for each in results.runs)  # chance
