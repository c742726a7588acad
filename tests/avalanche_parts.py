"""All our strategies, and all of Avalanche's plugins, at the smallest size that can learn."""

import random

import torch
from avalanche.training import plugins as stock
from helpers import colour_benchmark, make, tiny_clip, tiny_vit

from avl_prompts import (
    EASE,
    L2P,
    NSP2,
    SLCA,
    BestPrompt,
    ClassStatisticsPlugin,
    CLIPPrompt,
    CODAPrompt,
    DualPrompt,
    InfLoRA,
    RanPAC,
    SDLoRA,
    SimpleCIL,
    SinglePrompt,
    ZeroShotCLIP,
    baselines,
)

PROMPTS = [L2P, DualPrompt, SinglePrompt, BestPrompt, CLIPPrompt, ZeroShotCLIP]
RIVALS = [CODAPrompt, SimpleCIL, RanPAC, InfLoRA, NSP2, EASE, SLCA, SDLoRA]
BASELINES = [getattr(baselines, name) for name in baselines.__all__]
STRATEGIES = [*PROMPTS, *RIVALS, *BASELINES]
_VIT, _CLIP = tiny_vit(depth=2, embed_dim=16), tiny_clip(layers=1)


def small(method, *plugins, **options):
    """Seeded. A plugin is given as a function of the strategy, since some need its parts."""
    own = {
        DualPrompt: {"general_layers": [0], "expert_layers": [1], "num_experts": 2},
        SinglePrompt: {"layers": [0, 1], "lengths": 3},
        BestPrompt: {"plugins": [ClassStatisticsPlugin(32)]},
        CODAPrompt: {"layers": [0, 1], "pool_size": 6, "num_tasks": 3},
        RanPAC: {"plugins": [ClassStatisticsPlugin(32)], "adapter_width": 4},
        EASE: {"adapter_width": 4},
        InfLoRA: {"rank": 2, "num_tasks": 3},
    }.get(method, {})
    if method is not ZeroShotCLIP:
        own |= {"lr": 0.01, "train_mb_size": 4}
    if "mem_size" in method.Options.specs():
        own["mem_size"] = 60
    seed_all(0)
    if method is ZeroShotCLIP:
        names = ["red", "green", "yellow", "blue", "pink", "cyan"]
        shared = {"evaluator": None, "precision": "fp32", "device": "cpu"}
        strategy = method(class_names=names, backbone=_CLIP, **shared | options)
    else:
        backbone = _CLIP if method is CLIPPrompt else _VIT
        strategy = make(method, **{"backbone": backbone} | own | options)
    strategy.plugins[:0] = [plugin(strategy) for plugin in plugins]
    for plugin in strategy.plugins:
        if isinstance(plugin, stock.BiCPlugin):
            plugin.stage_2_epochs = 3
    return strategy


def seed_all(seed):
    random.seed(seed)
    torch.manual_seed(seed)


def small_benchmark(**options):
    return colour_benchmark(per_class=4, **options)


def _scheduler(strategy):
    return torch.optim.lr_scheduler.ExponentialLR(strategy.optimizer, 0.5)


PLUGINS = {
    "AGEMPlugin": lambda s: stock.AGEMPlugin(8, 8),
    "BiCPlugin": lambda s: stock.BiCPlugin(60),
    "CWRStarPlugin": lambda s: stock.CWRStarPlugin(s.model),
    "CoPEPlugin": lambda s: stock.CoPEPlugin(),
    "CurrentDataFeCAMUpdate": lambda s: stock.CurrentDataFeCAMUpdate(),
    "CurrentDataNCMUpdate": lambda s: stock.CurrentDataNCMUpdate(),
    "EWCPlugin": lambda s: stock.EWCPlugin(100.0),
    "EarlyStoppingPlugin": lambda s: stock.EarlyStoppingPlugin(1, "test_stream", margin=2.0),
    "FeCAMOracle": lambda s: stock.FeCAMOracle(),
    "FeatureDistillationPlugin": lambda s: stock.FeatureDistillationPlugin(100),
    "FromScratchTrainingPlugin": lambda s: stock.FromScratchTrainingPlugin(),
    "GDumbPlugin": lambda s: stock.GDumbPlugin(12),
    "GEMPlugin": lambda s: stock.GEMPlugin(8, 0.5),
    "GSS_greedyPlugin": lambda s: stock.GSS_greedyPlugin(8, input_size=[3, 16, 16]),
    "GenerativeReplayPlugin": lambda s: stock.GenerativeReplayPlugin(),
    "LFLPlugin": lambda s: stock.LFLPlugin(10.0),
    "LRSchedulerPlugin": lambda s: stock.LRSchedulerPlugin(
        _scheduler(s), step_granularity="iteration"
    ),
    "LwFPlugin": lambda s: stock.LwFPlugin(10),
    "MASPlugin": lambda s: stock.MASPlugin(),
    "MIRPlugin": lambda s: stock.MIRPlugin(1, mem_size=16, subsample=4),
    "MemoryFeCAMUpdate": lambda s: stock.MemoryFeCAMUpdate(),
    "MemoryNCMUpdate": lambda s: stock.MemoryNCMUpdate(12),
    "NCMOracle": lambda s: stock.NCMOracle(),
    "RARPlugin": lambda s: stock.RARPlugin(4),
    "RWalkPlugin": lambda s: stock.RWalkPlugin(10.0, delta_t=1),
    "ReplayPlugin": lambda s: stock.ReplayPlugin(8),
    "SynapticIntelligencePlugin": lambda s: stock.SynapticIntelligencePlugin(1e4),
    "TrainGeneratorAfterExpPlugin": lambda s: stock.TrainGeneratorAfterExpPlugin(),
}
