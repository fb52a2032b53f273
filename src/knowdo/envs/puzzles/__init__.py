"""Puzzles whose size and novelty can be varied separately."""
