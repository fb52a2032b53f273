"""A user's Python function as the agent."""
