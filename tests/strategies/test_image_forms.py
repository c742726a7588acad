"""Training, `eval`, `load_model` and `predict` prepare an image alike, whatever its form."""

from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from avalanche.benchmarks import nc_benchmark, split_online_stream
from avalanche.training.plugins import EWCPlugin, ReplayPlugin
from helpers import (
    ACCURACY,
    Hooks,
    colour_benchmark,
    colour_images,
    from_datasets,
    make,
    naive,
    tiny_vit,
)
from PIL import Image, ImageOps
from torch.testing import assert_close
from torch.utils.data import TensorDataset
from torchvision import transforms as T
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from avl_prompts import (
    L2P,
    BestPrompt,
    ClassStatisticsPlugin,
    CropAndFlip,
    SinglePrompt,
    TimmTransform,
    baselines,
    load_images,
    load_model,
    split_benchmark,
)
from avl_prompts.deploy.classifier import predict
from avl_prompts.evaluation.drift import collect_features

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
CIFAR = T.Normalize((0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762))
X, Y = colour_images(per_class=2, seed=2)
CLOSE = {"atol": 1e-3, "rtol": 0}


def through(*steps):
    return T.Compose([T.ToPILImage(), *steps])


FORMS = {
    "PIL": through(),
    "array": through(np.array),
    "ToTensor": through(T.ToTensor()),
    "Normalize": through(T.ToTensor(), CIFAR),
    "v2": v2.Compose([v2.ToDtype(torch.float32, scale=True), v2.Normalize(CIFAR.mean, CIFAR.std)]),
    "bytes": lambda x: x.float(),
    "bytes, normalised": T.Compose([lambda x: x.float(), T.Normalize(120.0, 60.0)]),
}


def benchmark_through(transform, train_transform=None):
    return colour_benchmark(train_transform=train_transform or transform, eval_transform=transform)


def learned(benchmark, method=BestPrompt, online=False, **options):
    torch.manual_seed(0)
    options.setdefault("plugins", [ClassStatisticsPlugin(32), ReplayPlugin(8), EWCPlugin(1.0)])
    strategy, stream = make(method, test_crop=0.8, **options), benchmark.train_stream[:2]
    strategy.train(split_online_stream(stream, 8, seed=0) if online else stream)
    return strategy


def outcome(strategy, benchmark):
    outputs = []
    strategy.plugins.insert(0, Hooks(after_eval_iteration=lambda s: outputs.append(s.mb_output)))
    strategy.eval(benchmark.test_stream)
    return outputs, collect_features(strategy, benchmark.test_stream[0])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"online": True, "method": L2P, "plugins": []},
        {"method": baselines.DERPlusPlus, "plugins": []},
    ],
    ids=["best", "online", "baseline"],
)
def test_every_form_gives_the_result_of_uint8(form, options):
    options = options | {"optimizer": torch.optim.SGD}  # Adam would magnify the rounding.
    plain, other = colour_benchmark(), benchmark_through(FORMS[form])
    expected = outcome(learned(plain, **options), plain)
    assert_close(outcome(learned(other, **options), other), expected, **CLOSE)


def test_the_model_reads_the_datasets_own_floats_also_after_a_checkpoint(tmp_path):
    def build():
        return make(L2P, image_size=32, test_crop=0.8)

    strategy, floats = build(), CIFAR(X / 255)
    strategy.train(benchmark_through(FORMS["Normalize"]).train_stream[0])
    strategy.save(tmp_path)
    resumed = build()
    resumed.load(tmp_path)
    for model in (strategy.model, resumed.model):
        assert_close(model(floats), strategy.model(X), **CLOSE)


def steps_of(benchmark, **options):
    seen = []
    hooks = Hooks(
        before_forward=lambda s: seen.append(s.model.backbone.preprocess.normalised(s.mb_x))
    )
    make(SinglePrompt, plugins=[hooks], **options).train(benchmark.train_stream[0], shuffle=False)
    return torch.cat(seen)


def prepared(x):
    return (x / 255 - 0.5) / 0.5


@pytest.mark.parametrize("shown", [False, True])
def test_prepared_floats_stay_as_they_are(shown):
    transform = through(T.ToTensor(), T.Normalize(0.5, 0.5)) if shown else prepared
    steps = steps_of(benchmark_through(transform), backbone=named_vit())
    assert torch.equal(steps, prepared(colour_images()[0][:16]))


def named_vit():
    vit = tiny_vit()
    vit.pretrained_cfg = {"mean": (0.5,) * 3, "std": (0.5,) * 3}
    return vit


def test_the_keyword_overrides_the_decision():
    x, options = colour_images()[0][:16], {"backbone": named_vit(), "augment": None}
    hidden, pixels = (
        benchmark_through(lambda x: CIFAR(x / 255)),
        benchmark_through(lambda x: x / 255),
    )
    assert_close(steps_of(hidden, float_images=CIFAR, **options), prepared(x))
    assert_close(steps_of(pixels, float_images="prepared", **options), x / 255)
    with pytest.raises(ValueError, match="takes float images as pixels"):
        steps_of(hidden, float_images="pixels", **options)
    with pytest.raises(ValueError, match="float_images must be"):
        make(L2P, float_images="raw")
    with pytest.raises(ValueError, match="neither pixels nor normalised"):
        steps_of(benchmark_through(lambda x: 9.0 * x))


def test_the_decision_holds_for_the_run():
    strategy = make(SinglePrompt, backbone=named_vit())
    strategy.train(benchmark_through(prepared).train_stream[0])
    bright = benchmark_through(lambda x: prepared(x).abs()).test_stream[0]  # All within [0, 1].
    expected = strategy.model.features(prepared(colour_images(seed=1)[0][:16]).abs())
    assert_close(collect_features(strategy, bright), expected)


@pytest.mark.parametrize("last", [T.PILToTensor(), T.Compose([T.ToTensor(), CIFAR])])
def test_no_image_is_augmented_twice(last):
    benchmark = benchmark_through(through(last), through(T.RandomHorizontalFlip(), last))
    x = prepared(colour_images()[0][:16])

    def unchanged(steps):
        return ((steps - x).flatten(1).abs().amax(dim=1) < 1e-4).tolist()

    steps = steps_of(benchmark, backbone=named_vit())
    assert unchanged(steps) == [not same for same in unchanged(steps.flip(-1))]
    assert not any(unchanged(steps_of(benchmark, backbone=named_vit(), augment=CropAndFlip())))


class Dictionaries(TensorDataset):
    def __getitem__(self, index):
        return dict(zip(("pixels", "label"), super().__getitem__(index), strict=True))


def collate(items):
    return torch.stack([i["pixels"] for i in items]), torch.stack([i["label"] for i in items])


@pytest.mark.parametrize(
    "items",
    [
        {"dataset": lambda x, y: TensorDataset(x, y[:, None])},
        {"dataset": Dictionaries, "collate_fn": collate},
    ],
    ids=["labels of shape (1,)", "dictionaries"],
)
def test_other_items_give_the_same_result(items):
    plain, other = from_datasets(), from_datasets(**items)
    expected = outcome(learned(plain), plain)
    assert_close(outcome(learned(other), other), expected, rtol=0, atol=0)


def test_dictionaries_without_a_collate_fn_are_explained():
    with pytest.raises(ValueError, match="give it a collate_fn"):
        learned(from_datasets(dataset=Dictionaries))


def test_converted_datasets_load_in_workers():
    benchmark, weights = benchmark_through(FORMS["Normalize"]), []
    for workers in (0, 2):
        torch.manual_seed(0)
        strategy = make(SinglePrompt)
        strategy.train(benchmark.train_stream[0], num_workers=workers)
        weights.append(strategy.model.state_dict())
    assert_close(*weights, rtol=0, atol=0)


@pytest.fixture(scope="module")
def model(backbone_name, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    strategy = learned(benchmark_through(FORMS["Normalize"]), backbone=backbone_name)
    with pytest.warns(UserWarning, match="is not saved"):
        strategy.save(folder)
    loaded = load_model(folder)
    assert_close(loaded(X)[:, :4], strategy.model(X)[:, :4], **CLOSE)
    return loaded


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x / 255,
        lambda x: x.double().numpy() / 255,
        lambda x: x.permute(0, 2, 3, 1).numpy(),
        lambda x: [T.ToPILImage()(image) for image in x],
        lambda x: [T.ToPILImage()(x[0]).convert("RGBA"), *x[1:].numpy()],
    ],
)
@pytest.mark.parametrize("shape", [(16, 16), (20, 50)])
def test_a_loaded_model_takes_every_form(model, form, shape):
    x = T.Resize(shape)(X)
    square = [ImageOps.fit(T.ToPILImage()(image), (16, 16)) for image in x]
    expected = model(torch.stack([T.PILToTensor()(image) for image in square]))
    assert_close(model(x), expected, rtol=0, atol=0)
    assert_close(model(form(x)), expected, **CLOSE)
    assert_close(model(form(x)[0]), expected[:1], **CLOSE)


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (X.float(), r"in \[0, 1\], and one runs from 0 to 255"),
        (CIFAR(X / 255), "without any normalisation"),
        (X / 0, r"in \[0, 1\]"),
        (X.long(), "int64"),
        ("photo.jpg", "got str"),
        (X[None], "2 or 3 dimensions"),
        ([], "no images"),
    ],
)
def test_and_refuses_the_rest(model, images, message):
    with pytest.raises(ValueError, match=message):
        model(images)


@pytest.mark.parametrize("source", ["load_images", "ImageFolder"])
def test_wide_photographs_meet_one_path(source, backbone_name, tmp_path):
    for index, (image, label) in enumerate(zip(*colour_images(2, 6), strict=True)):
        (tmp_path / f"data/{label}").mkdir(parents=True, exist_ok=True)
        wide = T.ToPILImage()(image).resize((60 + index, 24))
        wide.save(tmp_path / f"data/{label}/{index}.png")
    if source == "load_images":
        images = load_images(tmp_path / "data")
        benchmark, files = split_benchmark(images, 1), images.test.items
    else:
        images = ImageFolder(tmp_path / "data")
        benchmark = nc_benchmark(images, images, 1, task_labels=False, shuffle=False)
        files = [Path(path) for path, _ in images.samples]
    strategy = learned(benchmark, backbone=backbone_name, plugins=[ClassStatisticsPlugin(32)])
    strategy.save(tmp_path / "model")
    ((evaluated,), _), model = outcome(strategy, benchmark), load_model(tmp_path / "model")
    assert_close(model([Image.open(path) for path in files]), evaluated)
    model.register_forward_hook(lambda _, inputs, logits: predicted.append(logits))
    predicted = []
    assert [best.name for _, (best,) in predict(model, files)] == [f.parent.name for f in files]
    assert_close(predicted, [evaluated])


def test_avalanches_own_strategy_trains_a_timm_model_with_our_transform(backbone_name):
    vit = timm.create_model(backbone_name, pretrained=True, num_classes=2)
    digits = load_images("digits", train_per_class=40).first_classes(2)
    benchmark = split_benchmark(digits, 1, transform=TimmTransform(vit))
    image = benchmark.train_stream[0].dataset[0][0]
    expected = T.Resize(16)(prepared(digits.train[0][0])).expand(3, -1, -1)
    assert_close(image, expected)
    strategy = naive(vit, lr=0.01, train_epochs=3)
    strategy.train(benchmark.train_stream)
    assert strategy.eval(benchmark.test_stream)[ACCURACY] > 0.9
