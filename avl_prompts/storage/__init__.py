"""Checkpoints as safetensors and JSON. Nothing here unpickles, or imports Avalanche."""
