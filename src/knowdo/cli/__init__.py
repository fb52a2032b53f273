"""The knowdo command."""
