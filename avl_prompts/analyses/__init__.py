"""Analyses of the feature space and of prompt selection. `figures` draws their results."""

from avl_prompts.analyses.features import (
    Checkpoint,
    angles_by_task_gap,
    contrast_outputs,
    corresponding_angles,
    eigenspace,
    eigenspace_alignment,
    take_checkpoint,
    tsne,
    weighted_projection_angles,
)
from avl_prompts.analyses.selection import TaskIdentification, prompt_usage, task_identification

__all__ = [
    "Checkpoint",
    "TaskIdentification",
    "angles_by_task_gap",
    "contrast_outputs",
    "corresponding_angles",
    "eigenspace",
    "eigenspace_alignment",
    "prompt_usage",
    "take_checkpoint",
    "task_identification",
    "tsne",
    "weighted_projection_angles",
]
