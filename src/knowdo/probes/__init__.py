"""Experiments: each makes cases, grades them and declares its metrics and charts."""
