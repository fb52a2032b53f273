"""Checks that hold an agent's calls and claims against its own conversation. They need no rules file."""
