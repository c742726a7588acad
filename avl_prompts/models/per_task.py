"""These names are defined in `avl_prompts.models.blocks`."""

from avl_prompts.models.blocks import PerTask as PerTask
