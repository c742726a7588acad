"""A report's pictures, drawn at the size at which a paper prints them."""
