"""Training the classifier of the `tool-gate` remedy."""
