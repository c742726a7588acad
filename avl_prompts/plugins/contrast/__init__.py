"""The contrastive prompt."""
