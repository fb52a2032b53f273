"""Remedies wrap an agent to change what it does. Each is one file, and `registry.py` lists them."""
