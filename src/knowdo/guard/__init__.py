"""Remedies in production: what stands between an agent and its model, and what that remembers."""
