"""These names are defined in `avl_prompts.models.blocks`."""

from avl_prompts.models.blocks import PromptPool as PromptPool
from avl_prompts.models.blocks import cosine_distances as cosine_distances
