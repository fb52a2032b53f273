"""The examples that supervised fine-tuning learns from."""
