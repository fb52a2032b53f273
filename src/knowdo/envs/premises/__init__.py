"""Generated pairs of sound and flawed questions."""
