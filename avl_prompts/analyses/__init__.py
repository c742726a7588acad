"""Feature-space and prompt-selection analyses. `figures` draws them."""

from avl_prompts.analyses.angles import (
    angles_by_task_gap,
    corresponding_angles,
    eigenspace,
    eigenspace_alignment,
    weighted_projection_angles,
)
from avl_prompts.analyses.checkpoints import contrast_outputs, take_checkpoint, tsne
from avl_prompts.analyses.selection import prompt_usage, task_identification

__all__ = [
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
