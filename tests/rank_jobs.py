"""What the tests of several processes run, in each of them and in a single one."""

import os
import signal

import pytest
import torch
from avalanche.benchmarks import split_online_stream
from avalanche.training.plugins import ReplayPlugin
from helpers import (
    Hooks,
    OwnModule,
    all_plugins,
    both_plugins,
    colour_benchmark,
    make,
    naive,
    tiny_vit,
)

from avl_prompts import (
    EASE,
    L2P,
    NSP2,
    SLCA,
    BestPrompt,
    ClassStatisticsPlugin,
    CLIPPrompt,
    CODAPrompt,
    CropAndFlip,
    DualPrompt,
    GradientProjectionPlugin,
    InfLoRA,
    PromptContrastPlugin,
    RanPAC,
    SimpleCIL,
    SinglePrompt,
    baselines,
    distributed,
    make_evaluator,
)

CASES = {
    "l2p": lambda: (L2P, {"plugins": all_plugins(), "diversify": True}),
    "l2p-fixed": lambda: (L2P, {"query_per": "task"}),
    "dualprompt": lambda: (DualPrompt, {"plugins": all_plugins(), "num_experts": 1}),
    "clip": lambda: (CLIPPrompt, {"plugins": all_plugins(), "scenario": "task"}),
    "best": lambda: (BestPrompt, {"plugins": all_plugins(), "drift_limit": 1e-3}),
    "coda": lambda: (CODAPrompt, {"plugins": all_plugins()}),
    "inflora": lambda: (InfLoRA, {"rank": 2}),
    "ranpac": lambda: (RanPAC, {"plugins": [ClassStatisticsPlugin(32)], "dropout": 0}),
    "nsp2": lambda: (NSP2, {"backbone": tiny_vit(depth=2), "shape_weight": 0}),
    "ease": lambda: (EASE, {"backbone": tiny_vit(depth=1), "dropout": 0}),
    "slca": lambda: (SLCA, {"backbone": tiny_vit(depth=1)}),
    "simplecil": lambda: (SimpleCIL, {}),
    "infonce": lambda: (SinglePrompt, {"plugins": [PromptContrastPlugin(loss="infonce")]}),
    "afc": lambda: (SinglePrompt, {"plugins": [PromptContrastPlugin(loss="afc")]}),
    "online": lambda: (SinglePrompt, {"plugins": all_plugins(consolidate_every=4)}),
}


def learn(case):
    """Tasks of 22 images in minibatches of 7, so that the last leaves a rank with none."""
    torch.manual_seed(distributed.rank())  # Rank 0's seed must be the one that counts.
    method, options = CASES[case]()
    benchmark = colour_benchmark(per_class=11, task_labels=case == "clip")
    # Adam would blow rounding up where a gradient is zero but for it.
    sizes = {"train_mb_size": 7, "eval_mb_size": 7, "optimizer": torch.optim.SGD, "lr": 0.05}
    augment = CropAndFlip(min_area=1, flip=False) if case == "l2p" else None  # Both are off.
    strategy = make(method, augment=augment, **sizes, **options)
    for experience in benchmark.train_stream:
        stream = split_online_stream([experience], 15, seed=0) if case == "online" else experience
        strategy.train(stream)
        strategy.eval(benchmark.test_stream)
    tensors = dict(strategy.model.state_dict())
    for plugin in strategy.plugins:
        if isinstance(plugin, GradientProjectionPlugin):
            tensors |= {name: s.basis @ s.basis.mT for name, s in plugin.subspaces.items()}
        if isinstance(plugin, PromptContrastPlugin):
            tensors |= plugin.state_dict()["modules"]
    return strategy, {"tensors": tensors, "metrics": dict(strategy.evaluator.all_metric_results)}


def learn_all(folder):
    for case in CASES:
        strategy, outcome = learn(case)
        torch.save(outcome, folder / f"{case}-{distributed.rank()}.pt")
    strategy.save(folder / "checkpoint")
    strategy.load(folder / "checkpoint")


def record_batches(folder):
    seen, built = [], []
    hooks = Hooks(before_forward=lambda strategy: seen.append(strategy.mb_x))
    benchmark = colour_benchmark()
    for name, options in {"plain": {"augment": None}, "cropped": {"train_epochs": 1}}.items():
        evaluator = make_evaluator(loggers=lambda: built.append(1) or [])
        options = {"train_epochs": 2, "plugins": [hooks], "evaluator": evaluator} | options
        experience = benchmark.train_stream[0]
        if name == "cropped":
            experience.dataset = experience.dataset.subset([0] * 16)
        make(SinglePrompt, **options).train(experience)
        torch.save(torch.cat(seen), folder / f"{name}-{distributed.rank()}.pt")
        seen.clear()
    assert bool(built) == (distributed.rank() == 0)

    with pytest.raises(ValueError, match="does not average gradients"):
        make(baselines.Naive)
    with pytest.raises(ValueError, match="does not average gradients"):
        naive(OwnModule(), both_plugins()).train(benchmark.train_stream[0])
    with pytest.raises(ValueError, match=r"ReplayPlugin .* one process only"):
        make(SinglePrompt, plugins=[ReplayPlugin(8)]).train(benchmark.train_stream)
    own_loader = Hooks(before_training_exp=lambda s: setattr(s, "dataloader", list(s.dataloader)))
    with pytest.raises(ValueError, match="replaced the data loader"):
        make(SinglePrompt, plugins=[own_loader]).train(benchmark.train_stream)


def lose_a_rank():
    def die(strategy):
        if distributed.rank() == 1 and strategy.clock.train_iterations == 2:
            os.kill(os.getpid(), signal.SIGKILL)

    make(SinglePrompt, plugins=[Hooks(before_forward=die)]).train(colour_benchmark().train_stream)
