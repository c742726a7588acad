"""Accuracy, forgetting and feature drift, and the default evaluator."""
