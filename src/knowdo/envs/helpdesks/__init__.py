"""The rules probe's built-in cases: six help desks, each with a policy of six rules."""
