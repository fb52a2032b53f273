"""Reading logs of any format into episodes and decision tables."""
