"""From successful episodes to routines."""
