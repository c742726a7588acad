"""Make Avalanche's own plugins and metrics right for our strategies, or refuse them."""
