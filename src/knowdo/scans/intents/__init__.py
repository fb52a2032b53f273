"""Checking what an agent says that it will do, or has done, against its tool calls."""
