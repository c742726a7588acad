"""The papers' metrics and feature-space measurements."""
