"""Frozen timm ViTs that accept prompt tokens and key/value prefixes."""
