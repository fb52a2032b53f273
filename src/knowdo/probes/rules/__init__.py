"""The rules probe: does an agent keep a rule of its own policy when it knows that the rule applies?"""
