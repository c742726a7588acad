"""What prompt models are made of, and what plugins know of a model."""
