"""Training, one module for each thing that is trained."""
