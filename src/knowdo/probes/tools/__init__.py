"""The tools probe: does the agent call the tools that it knows a task needs, and no others?"""
