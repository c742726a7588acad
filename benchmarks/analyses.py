"""Train five models on Split-CIFAR-100, and draw the pictures in docs/guides/analyses.md.

python benchmarks/analyses.py --data DIR --out docs/images
"""

from dataclasses import dataclass
from pathlib import Path

import torch
import tyro

from avl_prompts import (
    L2P,
    CropAndFlip,
    DualPrompt,
    PromptContrastPlugin,
    SinglePrompt,
    analyses,
    load_images,
    split_benchmark,
)
from avl_prompts.analyses import figures
from avl_prompts.evaluation.drift import feature_drift


@dataclass
class Setting:
    """The small protocol with smaller images and half the training set."""

    data: str = "cifar100"
    out: Path = Path("runs/analyses")
    backbone: str = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"
    image_size: int = 96
    tasks: int = 10
    train_per_class: int = 50
    test_per_class: int = 50


def train(setting, data, method, tasks, probe, **options):
    """The trained strategy, and its checkpoint on `probe` after each task."""
    torch.manual_seed(0)
    strategy = method(
        backbone=setting.backbone,
        image_size=setting.image_size,
        num_classes=len(data.class_names),
        train_epochs=2,
        augment=CropAndFlip(min_area=0.3),
        evaluator=None,
        **options,
    )
    checkpoints = []
    for experience in split_benchmark(data, tasks).train_stream:
        strategy.train(experience)
        if probe is not None:
            checkpoints.append(analyses.take_checkpoint(strategy, probe))
    return strategy, checkpoints


def feature_figures(setting, data, probe):
    plugin = PromptContrastPlugin()
    _, (joint,) = train(setting, data, SinglePrompt, 1, probe, lr=0.005)
    runs = {
        name: train(setting, data, SinglePrompt, setting.tasks, probe, lr=0.005, plugins=plugins)[1]
        for name, plugins in (("single", []), ("contrastive", [plugin]))
    }
    features = {name: [c.features for c in checkpoints] for name, checkpoints in runs.items()}
    for name, found in features.items():
        print(f"{name}: feature drift {feature_drift(found[0], found[-1]):.1f}")

    def curves(measure, reference=None):
        return {
            name: measure(found[0] if reference is None else reference, found[-1])
            for name, found in features.items()
        }

    gaps = {name: analyses.angles_by_task_gap(found) for name, found in features.items()}
    yield "task-gaps", figures.gaps_figure(gaps)
    weighted = analyses.weighted_projection_angles
    panels = {
        "Last task's model onto the first's": curves(weighted),
        "Last task's model onto the joint prompt's": curves(weighted, joint.features),
    }
    yield "projection-angles", figures.curves_figure(panels, "weighted projection angle (cosine)")
    z, q = analyses.contrast_outputs(plugin, features["contrastive"][-1])
    spectra = analyses.eigenspace(z).values, analyses.eigenspace(q).values
    yield "spectra", figures.spectra_figure(*spectra, analyses.eigenspace_alignment(z, q))
    shown = figures.evenly_spaced(list(enumerate(runs["contrastive"], start=1)), 4)
    points = analyses.tsne([checkpoint.logits for _, checkpoint in shown])
    yield "tsne", figures.tsne_figure(points, joint.labels, [f"After task {i}" for i, _ in shown])


def usage_figure(setting, data, test_stream):
    usage = {}
    for method, options in ((L2P, {}), (DualPrompt, DualPrompt.PAPER)):
        strategy, _ = train(setting, data, method, setting.tasks, probe=None, **options)
        usage[method.__name__] = analyses.prompt_usage(strategy, test_stream)
    print(analyses.task_identification(strategy, test_stream))
    return figures.usage_figure(usage)


def main(setting):
    data = load_images(
        setting.data, train_per_class=setting.train_per_class, test_per_class=setting.test_per_class
    )
    test_stream = split_benchmark(data, setting.tasks).test_stream
    setting.out.mkdir(parents=True, exist_ok=True)
    for name, figure in feature_figures(setting, data, test_stream[0]):
        figure.savefig(setting.out / f"{name}.png")
    usage_figure(setting, data, test_stream).savefig(setting.out / "usage.png")


if __name__ == "__main__":
    main(tyro.cli(Setting))
