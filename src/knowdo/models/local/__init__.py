"""Hugging Face models run in this process. Only this package imports torch."""
