"""The Avalanche template behind every strategy."""
