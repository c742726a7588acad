"""The built-in prompt methods, each in a folder of its own.

A folder's `__init__.py` has the options and the names, and needs no torch, so that `--help` is
quick. `model.py` has all that the method computes, and needs no Avalanche, so that `load_model` is.
`strategy.py` names the two in an Avalanche strategy. Defaults are the authors' for CIFAR-100.
"""
