import pytest
import torch

from avl_prompts import (
    L2P,
    BestPrompt,
    ClassStatisticsPlugin,
    DualPrompt,
    GradientProjectionPlugin,
    SinglePrompt,
    load_images,
    split_benchmark,
)
from avl_prompts.data.transforms import CropAndFlip

pytestmark = pytest.mark.pretrained


@pytest.mark.parametrize("method", [L2P, DualPrompt, SinglePrompt])
def test_a_pretrained_vit_learns_digits(method):
    data = load_images("digits", train_per_class=24, test_per_class=15)
    benchmark = split_benchmark(data, 5, task_labels=True)
    strategy = method(
        backbone="vit_tiny_patch16_224.augreg_in21k_ft_in1k",
        image_size=64,
        num_classes=10,
        scenario="task",
        augment=CropAndFlip(0.8, flip=False),
        plugins=[GradientProjectionPlugin()],
        train_mb_size=8,
        train_epochs=3,
        precision="fp32",
        device="cpu",
        evaluator=None,
    )
    strategy.train(benchmark.train_stream[:2])
    assert (
        strategy.eval(benchmark.test_stream[:2])["Average_Accuracy/eval_phase/test_stream"] > 0.75
    )
    x = torch.stack([image for image, _ in data.test][:8])
    alone = torch.cat([strategy.model(image[None]) for image in x])
    torch.testing.assert_close(strategy.model(x.flip(0)).flip(0), alone, atol=1e-4, rtol=0)


def test_the_recipe_keeps_up_with_the_frozen_backbone_on_two_class_tasks():
    """Digits look alike to the backbone, so training soon moves them further than they differ."""
    benchmark = split_benchmark(load_images("digits", train_per_class=48, test_per_class=30), 5)

    def accuracy(**options):
        torch.manual_seed(0)
        strategy = BestPrompt(
            backbone="vit_tiny_patch16_224.augreg_in21k_ft_in1k",
            image_size=64,
            num_classes=10,
            augment=CropAndFlip(0.8, flip=False),
            plugins=[ClassStatisticsPlugin(500)],
            train_epochs=1,
            precision="fp32",
            device="cpu",
            evaluator=None,
            **options,
        )
        strategy.train(benchmark.train_stream)
        return strategy.eval(benchmark.test_stream)["Average_Accuracy/eval_phase/test_stream"]

    assert accuracy() > accuracy(layers=()) - 0.04
