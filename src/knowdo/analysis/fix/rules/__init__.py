"""The fix for the rules probe: which remedy keeps an agent to its policy without blocking good work."""
