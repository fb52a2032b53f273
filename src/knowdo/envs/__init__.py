"""Environments, task generators and classical policies."""
