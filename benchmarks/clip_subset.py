"""Zero-shot CLIP beside learned prompts on a subset of Split-CIFAR-100, in both scenarios.

    python benchmarks/clip_subset.py --data DIR

Training does not depend on the scenario, so each model is trained once and its logits are scored
both ways. The figures are in docs/results.md.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Literal

import torch
import tyro
from avalanche.core import SupervisedPlugin

from avl_prompts import (
    CLIPPrompt,
    GradientProjectionPlugin,
    ZeroShotCLIP,
    load_images,
    split_benchmark,
)
from avl_prompts.evaluation.drift import collect_features, feature_drift
from avl_prompts.evaluation.matrix import AccuracyMatrix

Method = Literal["zero-shot", "clip", "clip-pgp", "clip-paper"]
STRATEGIES = {
    "zero-shot": ZeroShotCLIP,
    "clip": CLIPPrompt,
    "clip-pgp": CLIPPrompt,
    "clip-paper": partial(CLIPPrompt, **CLIPPrompt.PAPER),
}


@dataclass
class Setting:
    """The first `tasks` tasks of the split into `of_tasks`."""

    data: str = "cifar100"
    methods: list[Method] = field(default_factory=lambda: ["zero-shot", "clip", "clip-pgp"])
    backbone: str = "ViT-B-32-quickgelu/openai"
    tasks: int = 4
    of_tasks: int = 10
    train_per_class: int = 16
    test_per_class: int = 20
    seed: int = 0


class WithinTask(SupervisedPlugin):
    """Scores a class-incremental evaluation's logits among each experience's own classes."""

    def __init__(self):
        super().__init__()
        self.matrix = AccuracyMatrix([])

    def after_training_exp(self, strategy, **kwargs):
        self.matrix.tasks.append(strategy.experience.current_experience)

    def before_eval_exp(self, strategy, **kwargs):
        self.correct = 0

    def after_eval_iteration(self, strategy, **kwargs):
        own = torch.tensor(strategy.experience.classes_in_this_experience, device=strategy.device)
        self.correct += (own[strategy.mb_output[:, own].argmax(dim=1)] == strategy.mb_y).sum()

    def after_eval_exp(self, strategy, **kwargs):
        test, row = strategy.experience, self.matrix.rows.setdefault(len(self.matrix.tasks) - 1, {})
        row[test.current_experience] = int(self.correct) / len(test.dataset)


def table_row(setting, data, method):
    torch.manual_seed(setting.seed)
    benchmark, within = split_benchmark(data, setting.of_tasks), WithinTask()
    projection = [GradientProjectionPlugin(threshold=0.9)] if method == "clip-pgp" else []
    strategy = STRATEGIES[method](
        backbone=setting.backbone,
        class_names=data.class_names,
        plugins=[within, *projection],
        evaluator=None,
    )
    features = []
    for task in range(setting.tasks):
        strategy.train(benchmark.train_stream[task])
        metrics = strategy.eval(benchmark.test_stream[: task + 1])
        if task in (0, setting.tasks - 1):
            features.append(collect_features(strategy, benchmark.test_stream[0]))
    fractions = (
        metrics["Average_Accuracy/eval_phase/test_stream"],
        metrics["Average_Forgetting/eval_phase/test_stream"],
        within.matrix.average_accuracy(),
        within.matrix.forgetting(),
    )
    cells = [f"{100 * value:.1f}" for value in fractions] + [f"{feature_drift(*features):.1f}"]
    return f"| `{method}` | {' | '.join(cells)} |"


def main(setting):
    data = load_images(
        setting.data, train_per_class=setting.train_per_class, test_per_class=setting.test_per_class
    )
    print("| Method | Class-incremental | Forgetting | Task-incremental | Forgetting | Drift |")
    print("|---" * 6 + "|")
    for method in setting.methods:
        print(table_row(setting, data, method), flush=True)


if __name__ == "__main__":
    main(tyro.cli(Setting))
