"""These names are defined in `avl_prompts.deploy.classifier`."""

from avl_prompts.deploy.classifier import predict as predict
