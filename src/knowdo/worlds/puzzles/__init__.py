"""Puzzles of a given solution length, each as it is usually told, relabelled, and with an altered rule."""
