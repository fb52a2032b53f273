"""Tic-tac-toe: does the agent play the winning or blocking square that it can name?"""
