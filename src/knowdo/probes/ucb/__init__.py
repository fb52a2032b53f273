"""The knowing-doing gap on the UCB rule: a ladder of short questions, and the paper's matrix."""
