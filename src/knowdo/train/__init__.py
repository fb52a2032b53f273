"""Training: `sft`, `ppo` and `grpo` fine-tune a local model, and `gate` and `workflows` fit two remedies.

`job` resolves a user's options, and `run` builds the trainer for a job and runs it on `engine`.
"""
