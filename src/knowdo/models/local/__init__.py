"""Hugging Face models that run in this process. Importing this package's modules loads torch."""
