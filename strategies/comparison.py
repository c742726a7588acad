"""Prompt methods beside Avalanche's baselines on one stream, with Avalanche's own evaluator.

Afterwards, `tensorboard --logdir runs/comparison` overlays the runs.

    python strategies/comparison.py --help
"""

from functools import partial
from pathlib import Path

import torch
import tyro
from avalanche.evaluation.metrics import accuracy_metrics, forgetting_metrics
from avalanche.logging import TensorboardLogger
from avalanche.training.plugins import EvaluationPlugin

from avl_prompts import (
    L2P,
    BestPrompt,
    DualPrompt,
    PaperMetrics,
    baselines,
    load_images,
    split_benchmark,
)


def main(
    data: str = "cifar100",
    tasks: int = 10,
    train_per_class: int | None = None,
    backbone: str = "vit_base_patch16_224.augreg_in21k",
    epochs: int = 5,
    mem_size: int = 5000,
    log_dir: Path = Path("runs/comparison"),
) -> None:
    images = load_images(data, train_per_class=train_per_class)
    benchmark = split_benchmark(images, tasks)
    methods = {
        "l2p": L2P,
        "dualprompt": DualPrompt,
        "best": BestPrompt,
        "naive": baselines.Naive,
        "ewc": baselines.EWC,
        "lwf": baselines.LwF,
        "replay": partial(baselines.Replay, mem_size=mem_size),
        "derpp": partial(baselines.DERPlusPlus, mem_size=mem_size),
        "bic": partial(baselines.BiC, mem_size=mem_size),
        "icarl": partial(baselines.ICaRL, mem_size=mem_size),
        "agem": partial(baselines.AGEM, mem_size=mem_size),
        "joint": baselines.JointTraining,
    }
    for name, method in methods.items():
        torch.manual_seed(0)
        evaluator = EvaluationPlugin(
            accuracy_metrics(experience=True, stream=True),
            forgetting_metrics(experience=True),
            PaperMetrics(),
            loggers=[TensorboardLogger(log_dir / name)],
        )
        strategy = method(
            backbone=backbone,
            num_classes=len(images.class_names),
            train_epochs=epochs,
            train_mb_size=24,  # TensorBoard's axis counts updates, so one size lines the runs up.
            evaluator=evaluator,
        )
        # Joint training takes the whole stream at once.
        for experience in [benchmark.train_stream] if name == "joint" else benchmark.train_stream:
            strategy.train(experience)
            metrics = strategy.eval(benchmark.test_stream)
        print(f"{name}: {metrics['Average_Accuracy/eval_phase/test_stream']:.1%}")


if __name__ == "__main__":
    tyro.cli(main)
