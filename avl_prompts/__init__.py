"""Prompt methods for continual learning, as Avalanche strategies on frozen ViTs."""

import warnings

import lazy_loader

__version__ = "0.3.0"

# Importing Avalanche warns of a missing solver, which only its GEM needs.
warnings.filterwarnings("ignore", "no QP solver found", module="qpsolvers")

# `__init__.pyi` lists the public names, and each is imported on first use: torch and Avalanche
# take seconds to load, which `--help` should not pay, and `load_model` needs no Avalanche.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
