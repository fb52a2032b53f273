"""Searching for the remedies that help an agent, and proving the winner."""
