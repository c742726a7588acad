"""Classifiers that read pooled features: from texts, or solved from class statistics."""
