"""One shared Avalanche template, and a thin class per method."""
