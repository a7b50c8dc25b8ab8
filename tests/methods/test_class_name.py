import pytest
import torch
import torch.nn.functional as F
import transformers
from tiny_models import LAYERS, save_tiny_clip
from torch.testing import assert_close
from toys import SESSIONS, in_float32, photos, taught, tiny

from dcs_fscil.core.errors import UserError
from dcs_fscil.core.randomness import stream
from dcs_fscil.data.protocol import LabelledImages
from dcs_fscil.learner.learner import Learner
from dcs_fscil.methods import plus
from dcs_fscil.methods.class_name import ClassTexts
from dcs_fscil.methods.feature_memory import join

SIGLIP = "google/siglip-base-patch16-224"


def on(model, side, *layers):
    backbone = {"backbone": f"transformers:{model}", "crop": side}
    return tiny({"arms": ["class-name"], "data": {"size": side}, "model": backbone}, *layers)


def enlarged(data, side):
    images = data.images.repeat_interleave(side // 8, 2).repeat_interleave(side // 8, 3)
    return LabelledImages(images, data.labels, data.names)


def stock_cosines(model, images, prompts, **options):
    processor = transformers.AutoProcessor.from_pretrained(model)
    inputs = processor(text=prompts, images=list(images), return_tensors="pt", **options)
    with torch.no_grad():
        output = transformers.AutoModel.from_pretrained(model)(**inputs)
    return output.image_embeds @ output.text_embeds.T


@in_float32
@pytest.mark.parametrize("fantasy", ["none", "rotations2"])
def test_scores_are_the_stock_models_cosines_also_after_saving(tmp_path, fantasy):
    model = save_tiny_clip(tmp_path / "clip")
    prompts = {"generator": {"prompt": "one {name}"}, "data": {"class_names": {"d": "dog"}}}
    config = on(model, 32, prompts, {"model": {"fantasy": fantasy}})
    sessions = [enlarged(data, 32) for data in (*SESSIONS[:2], photos("be", 1))]  # the last adds no class
    taught(config, sessions)[0].save(tmp_path / "model")
    method = Learner.load(tmp_path / "model", allow="toys:ByName").method
    images = sessions[1].images
    expected = stock_cosines(model, images, ["one a", "one b", "one c", "one dog", "one e"], padding=True)
    assert_close(method.scores(method.encode(images)), expected, atol=1e-3, rtol=0)


def test_a_backbone_that_reads_no_text_is_refused(tmp_path):
    transformers.ViTModel(transformers.ViTConfig(**LAYERS, image_size=8, patch_size=4)).save_pretrained(
        tmp_path
    )
    transformers.ViTImageProcessor().save_pretrained(tmp_path)
    for config in (tiny(arms=["class-name"]), on(tmp_path, 8)):
        with pytest.raises(UserError, match="needs a CLIP or SigLIP backbone"):
            taught(config)


@in_float32
def test_siglip_equals_its_stock_model_and_needs_only_the_names(hub):
    images = torch.tensor([[230, 25, 25], [25, 25, 230]]).byte()[..., None, None].repeat(1, 1, 224, 224)
    mislabelled = LabelledImages(images, torch.tensor([1, 0]), ("red", "blue"))
    method = taught(on(SIGLIP, 224), [mislabelled])[0].method
    scores, prompts = method.scores(method.encode(images)), ["a photo of red", "a photo of blue"]
    assert_close(scores, stock_cosines(SIGLIP, images, prompts, padding="max_length"), atol=1e-3, rtol=0)
    assert scores.argmax(1).tolist() == [0, 1]


@in_float32
@pytest.mark.parametrize("right", [True, False])
def test_plus_weighs_names_by_what_they_say_of_the_shots(tmp_path, monkeypatch, right):
    """The backbone's features are replaced by noisy copies of one direction for each class."""
    random, sizes = stream("names"), [40] * 6 + [3] * 6
    centres = torch.randn(12, LAYERS["hidden_size"], generator=random)

    def features(plus, images):
        noise = torch.randn(len(images), 1, centres.shape[1], generator=random)
        return join([centres[images[:, 0, 0, 0].long(), None] + 2 * noise], plus.settings.power)

    def extend(self, names):
        self.texts = 0.1 * F.normalize(centres if right else centres.roll(1, 0))[: len(names)]

    def session(classes, counts):
        labels = torch.arange(len(classes)).repeat_interleave(torch.tensor(counts))
        images = (labels + classes[0]).byte()[:, None, None, None].repeat(1, 3, 32, 32)
        return LabelledImages(images, labels, tuple(map(str, classes)))

    monkeypatch.setattr(plus, "base_features", features)
    monkeypatch.setattr(ClassTexts, "extend", extend)
    config = on(save_tiny_clip(tmp_path / "clip"), 32, {"arms": ["plus-names"]})
    method = taught(config, [session(range(6), sizes[:6]), session(range(6, 12), sizes[6:])])[0].method
    test = session(range(12), [200] * 12)
    encoded = method.encode(test.images)
    with_names, without = (
        (scores.argmax(1) == test.labels).float().mean()
        for scores in (method.scores(encoded), plus.PlusNogen.scores(method, encoded))
    )
    assert with_names - without > (0.03 if right else -0.01)
