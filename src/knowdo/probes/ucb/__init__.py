"""The UCB probe: when a model knows which option has the highest UCB value, does it take it?"""
