"""The complexity probe."""
