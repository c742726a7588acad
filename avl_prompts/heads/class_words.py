"""These names are defined in `avl_prompts.heads.text`."""

from avl_prompts.heads.text import class_words as class_words
