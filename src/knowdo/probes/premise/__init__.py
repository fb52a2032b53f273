"""Flawed premises: does the agent say so when it knows that a question is wrong?"""
