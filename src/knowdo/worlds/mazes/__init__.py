"""Mazes from several generators, and the A* search whose effort is their difficulty."""
