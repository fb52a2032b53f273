"""Contextual bandits: does the agent fit its choice to the case before it?"""
