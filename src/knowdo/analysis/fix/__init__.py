"""`knowdo fix`: searches for the remedies that help an agent, and confirms the best on fresh cases."""
