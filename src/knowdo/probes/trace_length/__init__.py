"""The length of a model's reasoning against the effort that A* needs, for each generator of mazes."""
