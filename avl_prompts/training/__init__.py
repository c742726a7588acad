"""The strategies' base classes: `base` has `train` and `eval`, and `template` has the step."""
