"""Against the logits of the authors' own training loops, from the same weights and images.

Each trace comes from running their public code, at the commit that the method's page names, on
random weights and images. It has three tasks, which are read in order and without augmentation.
"""

import open_clip
import pytest
import torch
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.benchmarks.utils import AvalancheDataset
from helpers import make
from safetensors.torch import load_file
from stored_cases import STORED
from timm.models.vision_transformer import VisionTransformer
from torch.testing import assert_close
from torch.utils.data import TensorDataset

from avl_prompts import (
    EASE,
    NSP2,
    SLCA,
    ClassStatisticsPlugin,
    CLIPPrompt,
    CODAPrompt,
    HeadAlignmentPlugin,
    InfLoRA,
    RanPAC,
    SDLoRA,
)
from avl_prompts.plugins.projection.basis import sharpest_bend

CLOSE = {"atol": 2e-5, "rtol": 0}
CIFAR = (
    "apple aquarium_fish baby bear beaver bed bee beetle bicycle bottle bowl boy bridge bus "
    "butterfly camel can castle caterpillar cattle chair chimpanzee clock cloud cockroach couch "
    "crab crocodile cup dinosaur"
)


def trace_of(name):
    return load_file(STORED / f"authors-trace/{name}.safetensors")


def part(trace, prefix):
    return {k.removeprefix(prefix): v for k, v in trace.items() if k.startswith(prefix)}


def on_vit(method, trace, **options):
    vit = VisionTransformer(16, 4, embed_dim=32, depth=6, num_heads=2, num_classes=0)
    vit.load_state_dict(part(trace, "vit."))
    return make(method, backbone=vit, num_classes=9, train_epochs=4, **options)


def trained(strategy, trace, start=lambda task: None):
    """Yields each task's number and its steps' rates, once it is learned."""
    tasks = zip(trace["train_x"].chunk(3), trace["train_y"].chunk(3), strict=True)
    datasets = [AvalancheDataset([TensorDataset(*task)]) for task in tasks]
    rates = []
    strategy.optimizer.register_step_pre_hook(lambda o, *_: rates.append(o.param_groups[0]["lr"]))
    read = strategy.model.read_experience
    for task, experience in enumerate(benchmark_from_datasets(train=datasets).train_stream):
        strategy.model.read_experience = lambda images, task=task: (read(images), start(task))
        rates.clear()
        strategy.train(experience, shuffle=False)
        yield task, rates


def assert_logits(strategy, trace, task):
    theirs = trace[f"task{task}.logits"]
    assert_close(strategy.model(trace["test_x"])[:, : theirs.shape[1]], theirs, **CLOSE)


def test_coda_prompt():
    trace = trace_of("coda")
    strategy = on_vit(CODAPrompt, trace, lr=0.01, num_tasks=3, pool_size=12)
    strategy.model.head.load_state_dict(part(trace, "head."))

    def start(task):
        own, theirs = list(strategy.model.components)[-1], part(trace, f"task{task}.")
        own.keys.data, own.attention.data = theirs["keys"], theirs["attention"]
        for layer, prompts in enumerate(theirs["prompts"].unflatten(-1, (2, 16)).transpose(2, 3)):
            own.prefixes.k[layer].data, own.prefixes.v[layer].data = (
                half.clone() for half in prompts.chunk(2, dim=2)
            )

    for task, rates in trained(strategy, trace, start):
        assert rates == pytest.approx(trace["rates"].tolist())
        assert_logits(strategy, trace, task)


def test_inflora():
    trace = trace_of("inflora")
    strategy = on_vit(InfLoRA, trace, lr=0.005, num_tasks=3, rank=4)
    strategy.model.head.load_state_dict(part(trace, "head."))
    for task, rates in trained(strategy, trace):
        assert rates == pytest.approx(trace["rates"].tolist())
        ranks = strategy.model.protected.any(dim=1).sum(dim=1)
        assert ranks.tolist() == trace[f"task{task}.ranks"].tolist()
        assert_logits(strategy, trace, task)


def test_ranpac():
    trace, options = trace_of("ranpac"), {"adapter_width": 8, "dropout": 0}
    strategy = on_vit(RanPAC, trace, lr=0.3, plugins=[ClassStatisticsPlugin(64)], **options)
    model, x = strategy.model, trace["test_x"]
    for adapter, down in zip(model.adapters, trace["adapters.down"], strict=True):
        adapter.down.weight.data = down.clone()
    model.trained_head.weight.data[:3] = trace["head.weight"]
    sums = model.head.statistics
    sums.projection = trace["projection"]
    for task, rates in trained(strategy, trace):
        assert rates == pytest.approx([] if task else trace["rates"].tolist())
        assert_close(features := model.features(x), trace["features"], **CLOSE)
        if task == 0:
            assert_close(model.trained_head(features)[:, :3], trace["cosine_logits"], **CLOSE)
        # With the penalty that they chose. They solve in fp32, which rounds more.
        totals = sums.counts[:, None] * sums.means.double()
        gram = sums.scatter.square() + sums.means.double().T @ totals
        gram += trace["ridges"][task] * torch.eye(64)
        logits = sums.expand(features).double() @ torch.linalg.solve(gram, totals.T)
        assert_close(
            logits[:, : 3 * task + 3].float(), trace[f"task{task}.logits"], atol=3e-4, rtol=0
        )


def test_clip_prompts():
    trace = trace_of("clip")
    vision = {"image_size": 16, "patch_size": 4, "width": 64, "layers": 2, "head_width": 64}
    clip = open_clip.CLIP(32, vision, {"width": 32, "heads": 2, "layers": 2}, quick_gelu=True)
    table = torch.zeros(49408, 32).index_copy(0, trace["token_ids"], trace["token_rows"])
    clip.load_state_dict(part(trace, "clip.") | {"token_embedding.weight": table})
    options = {"train_epochs": 3, "train_mb_size": 10, "precision": "fp32", "device": "cpu"}
    options |= {"preset": "paper", "context_per": "task", "image_prompt_length": 10}
    strategy = CLIPPrompt(backbone=clip, class_names=CIFAR.split(), evaluator=None, **options)
    model = strategy.model
    assert_close(
        model.image_prompt.abs().max(), trace["image_prompt"].abs().max(), atol=2e-3, rtol=0
    )
    model.image_prompt.data = trace["image_prompt"].clone()

    def start(task):
        model.head.contexts[-1].data = trace["contexts"][task].clone()

    for task, rates in trained(strategy, trace, start):
        assert rates == pytest.approx(trace[f"task{task}.rates"].tolist())
        assert_logits(strategy, trace, task)


def start_head(head, trace, task):
    for name, value in part(trace, f"task{task}.head.").items():
        head.get_parameter(name).data[3 * task : 3 * task + 3] = value


def test_vpt_nsp2():
    trace, options = trace_of("nsp2"), {"temperature": 2, "milestones": (0.75,)}
    strategy = on_vit(NSP2, trace, lr=0.1, copy_first_head=True, **options)
    model, plugin = strategy.model, strategy.saved_plugins["GradientProjectionPlugin"]
    for own, theirs in zip(model.prompts.tokens, trace["prompts"], strict=True):
        own.data = theirs.clone()

    def start(task):
        if task != 1:  # That one has to be the copy.
            start_head(model.head, trace, task)

    for task, rates in trained(strategy, trace, start):
        assert rates == pytest.approx(trace["rates"].tolist())
        assert_logits(strategy, trace, task)
        for space, name in [("tokens", "width"), ("token_weights", "row")] * (task < 2):
            ranks = [plugin.subspaces[f"layer{layer}.{space}"].ranks[0] for layer in range(6)]
            assert ranks == trace[f"task{task}.{name}_cut"].tolist()
    assert list(map(sharpest_bend, trace["wide.values"])) == trace["wide.cut"].tolist()


def test_ease():
    trace = trace_of("ease")
    strategy = on_vit(EASE, trace, lr=0.3, adapter_width=8, dropout=0)
    model = strategy.model

    def start(task):
        start_head(model.head.trained, trace, task)
        for adapter, down in zip([*model.adapters][-1], trace[f"task{task}.down"], strict=True):
            adapter.down.weight.data = down.clone()

    for task, rates in trained(strategy, trace, start):
        assert rates == pytest.approx(trace["rates"].tolist())
        prototypes = torch.stack([own.rows for own in model.head.means], dim=1)
        assert_close(prototypes[: 3 * task + 3], trace[f"task{task}.prototypes"], **CLOSE)
        assert_logits(strategy, trace, task)


@pytest.mark.parametrize("noise", ["stored", "drawn"])
def test_slca(noise, monkeypatch):
    trace, plugin = trace_of("slca"), HeadAlignmentPlugin(lr=0.05)
    strategy = on_vit(SLCA, trace, lr=0.05, milestones=(0.75,), plugins=[plugin])
    draw, epochs = plugin.draw, []

    def draw_stored(task, device):
        epochs.append(task)
        epoch = epochs.count(task) - 1
        with monkeypatch.context() as patch:
            patch.setattr(torch, "randn", lambda *_: trace["noise"][epoch])
            patch.setattr(torch, "randperm", lambda _: trace[f"task{task}.order"][epoch].long())
            return draw(task, device)

    plugin.draw = draw_stored if noise == "stored" else draw
    for task, rates in trained(
        strategy, trace, lambda t: start_head(strategy.model.head, trace, t)
    ):
        assert rates == pytest.approx(trace["rates"].tolist())
        if noise == "stored" or task == 0:
            assert_logits(strategy, trace, task)
        else:
            own = strategy.model(trace["test_x"])[:, : 3 * task + 3]
            distance = (own - trace[f"task{task}.logits_mean"]) / trace[f"task{task}.logits_std"]
            assert 0.3 < distance.abs().max() < 6
    assert_close(plugin.unaligned["weight"], trace["trained_head.weight"], **CLOSE)


def test_sd_lora():
    trace = trace_of("sdlora")
    strategy = on_vit(SDLoRA, trace, lr=0.05, restart=True)
    model = strategy.model

    def start(task):
        start_head(model.head, trace, task)
        downs = trace[f"task{task}.down"].flatten(0, 1)
        for own, theirs in zip([*model.directions][-1].factors.down, downs, strict=True):
            own.data = theirs.clone()

    for task, rates in trained(strategy, trace, start):
        assert rates == pytest.approx(trace["rates"].tolist())
        magnitudes = torch.stack([direction.magnitude for direction in model.directions])
        assert_close(magnitudes, trace[f"task{task}.magnitudes"], **CLOSE)
        assert_logits(strategy, trace, task)
