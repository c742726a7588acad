"""What Avalanche's own plugins and metrics need in order to work with our strategies."""
