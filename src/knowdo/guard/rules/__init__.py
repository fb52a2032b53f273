"""Enforcing a rules file on live traffic: checking replies, holding streams, and reloading the file."""
