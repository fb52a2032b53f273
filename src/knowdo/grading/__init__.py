"""Graders of free replies."""
