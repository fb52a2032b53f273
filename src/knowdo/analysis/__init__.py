"""Comparing runs, gating on them, and searching for a fix."""
