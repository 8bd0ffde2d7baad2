"""Reinforcement learning of attack policies: the environment, the two learners and policy files."""
