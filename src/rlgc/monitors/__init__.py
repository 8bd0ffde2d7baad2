"""Stateful defenses, which detect the near-duplicate queries of black-box attacks."""
