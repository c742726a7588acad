"""Options, and the registry of methods. Nothing here imports torch, so `--help` is quick."""
