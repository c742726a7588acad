"""Every benchmark builder of Avalanche's."""

import pytest
import torch
from avalanche.benchmarks import (
    benchmark_from_datasets,
    class_incremental_benchmark,
    task_incremental_benchmark,
)
from avalanche.benchmarks.classic import SplitCIFAR100
from avalanche.benchmarks.utils import as_classification_dataset
from avalanche.benchmarks.utils.transform_groups import TransformGroups
from helpers import METHODS, Hooks, colour_benchmark, colour_images, from_datasets, labelled, make
from torch.utils.data import default_collate

from avl_prompts import GradientProjectionPlugin, SinglePrompt

ACCURACY = "Average_Accuracy/eval_phase/test_stream"


def class_incremental(wrap=as_classification_dataset):
    data = {
        name: wrap(labelled(*colour_images(seed=i))) for i, name in enumerate(["train", "test"])
    }
    return class_incremental_benchmark(data, num_experiences=3, class_order=list(range(6)))


BUILDERS = {
    "nc_benchmark": colour_benchmark,
    "class_incremental, 2 items": class_incremental,
    "class_incremental, 3 items": lambda: class_incremental(wrap=lambda data: data),
    "task_incremental": lambda: task_incremental_benchmark(class_incremental()),
    "from_datasets": from_datasets,
    "from_datasets, int32 labels": lambda: from_datasets(torch.int32),
}


def final_accuracy(method, benchmark, **options):
    torch.manual_seed(0)
    strategy = make(method, train_epochs=5, lr=0.01, **options)
    for experience in benchmark.train_stream:
        strategy.train(experience)
    return strategy.eval(benchmark.test_stream)[ACCURACY]


@pytest.mark.parametrize("builder", BUILDERS)
@pytest.mark.parametrize("method", METHODS)
def test_learns_from_every_builder(method, builder):
    batches = []
    hooks = Hooks(after_eval_iteration=lambda s: batches.append((s.mb_output, s.mb_y)))
    accuracy = final_accuracy(
        method, BUILDERS[builder](), plugins=[GradientProjectionPlugin(), hooks]
    )
    logits, labels = map(torch.cat, zip(*batches, strict=True))
    assert logits.isfinite().all()
    assert accuracy == pytest.approx((logits.argmax(dim=1) == labels).sum().item() / 48)
    # A random ViT cannot rank tasks against each other, but tells each task's two classes apart.
    within_task = logits.view(48, 3, 2)[range(48), labels // 2].argmax(dim=1)
    assert (within_task == labels % 2).float().mean() > 0.85


@pytest.mark.parametrize("method", METHODS)
def test_task_incremental_benchmark_in_the_task_scenario(method):
    assert final_accuracy(method, BUILDERS["task_incremental"](), scenario="task") > 0.9


@pytest.mark.parametrize("method", METHODS)
def test_the_stock_split_cifar100(method, cifar_download):
    benchmark = SplitCIFAR100(10, seed=0, dataset_root=cifar_download.root)
    outputs = []
    hooks = Hooks(after_eval_iteration=lambda s: outputs.append(s.mb_output))
    strategy = make(method, num_classes=100, plugins=[GradientProjectionPlugin(), hooks])
    strategy.train(benchmark.train_stream[:2])
    assert ACCURACY in strategy.eval(benchmark.test_stream)
    assert outputs[0][0].isfinite().nonzero()[:, 0].tolist() == sorted(benchmark.classes_order[:20])


def test_labels_follow_a_target_transform():
    x, y = colour_images(classes=2)
    shift = (None, lambda label: label + 4)
    groups = TransformGroups({"train": shift, "eval": shift})
    data = as_classification_dataset(labelled(x, y), transform_groups=groups)
    assert final_accuracy(SinglePrompt, benchmark_from_datasets(train=[data], test=[data])) > 0.9


def test_a_datasets_collate_function_is_used():
    sizes = []

    def collate(items):
        sizes.append(len(items))
        return default_collate(items)

    make(SinglePrompt).train(from_datasets(collate_fn=collate).train_stream[0])
    assert [size for size in sizes if size > 1] == [8, 8]  # Single items show what they hold.
