"""A local model or a Python function in the place of an upstream."""
