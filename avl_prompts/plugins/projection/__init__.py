"""Prompt Gradient Projection."""
