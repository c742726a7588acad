"""Use a trained model, without Avalanche."""
