"""Losses that tie the current prompt's features to the previous prompt's."""

from avl_prompts.losses.contrastive import BarlowTwinsLoss, InfoNCELoss, SimSiamLoss, VICRegLoss
from avl_prompts.losses.distillation import AFCLoss, Distillation, PODNetLoss, VIDLoss

__all__ = [
    "AFCLoss",
    "BarlowTwinsLoss",
    "Distillation",
    "InfoNCELoss",
    "PODNetLoss",
    "SimSiamLoss",
    "VICRegLoss",
    "VIDLoss",
]
