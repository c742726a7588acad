"""Runs the manual's examples as they are printed, in a small stand-in for a reader's machine."""
