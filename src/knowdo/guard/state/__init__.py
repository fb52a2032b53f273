"""`guard.db`: the trail, the counters, and what remedies remember."""
