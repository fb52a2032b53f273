"""A text environment of the user's, in the Gymnasium interface."""
