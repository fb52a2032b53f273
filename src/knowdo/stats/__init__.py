"""Confidence intervals, paired comparisons, sequential bounds, off-policy estimates and the gap itself."""
