"""`knowdo train rules`: examples from the rules probe's cases, their export, and the job that learns them."""
