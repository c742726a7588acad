"""Frozen timm ViTs that accept prompt tokens and edits to their layers."""
