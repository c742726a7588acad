"""The classifiers that read pooled features."""
