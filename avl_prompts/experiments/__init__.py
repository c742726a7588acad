"""Settings, the runner and the results behind the command line."""
