"""The parts of the answer grader, whose entry point is `knowdo.core.answers`."""
