"""The length probe."""
