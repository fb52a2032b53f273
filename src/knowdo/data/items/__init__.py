"""Turning a user's tables into the items of a probe or of training."""
