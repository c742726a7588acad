"""Adapt Avalanche's own plugins and metrics to our strategies, or refuse them."""
