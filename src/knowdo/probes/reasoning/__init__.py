"""The reasoning probe."""
