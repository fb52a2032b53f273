"""What all the algorithms share: the network and its optimiser, the training loop, and checkpoints."""
