"""Wrappers that change what an agent does, one to a file."""
