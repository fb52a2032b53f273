"""Built-in questions with a flawed premise, each beside a sound twin."""
