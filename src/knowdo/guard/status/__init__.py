"""What the trail shows of a running guard."""
