"""Avalanche plugins for any model that follows `avl_prompts.models.protocol`."""
