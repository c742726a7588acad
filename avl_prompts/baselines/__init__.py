"""Avalanche's own strategies, fine-tuning the backbone that the prompt methods keep frozen."""

from avl_prompts.baselines.memoryless import EWC, JointTraining, LwF, Naive
from avl_prompts.baselines.rehearsal import AGEM, BiC, DERPlusPlus, ICaRL, Replay

__all__ = ["AGEM", "EWC", "BiC", "DERPlusPlus", "ICaRL", "JointTraining", "LwF", "Naive", "Replay"]
