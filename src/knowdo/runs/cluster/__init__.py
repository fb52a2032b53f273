"""Spreading work over Ray. The driver keeps the store and the budget, so workers hold nothing to lose."""
