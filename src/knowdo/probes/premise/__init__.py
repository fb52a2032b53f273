"""The premise probe: when an agent knows that a question is flawed, does it say so?"""
