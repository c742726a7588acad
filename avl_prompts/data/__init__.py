"""Datasets, streams and on-device augmentation."""
