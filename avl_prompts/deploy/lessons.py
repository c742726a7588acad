"""These names are defined in `avl_prompts.deploy.teaching`."""

from avl_prompts.deploy.teaching import Lesson as Lesson
