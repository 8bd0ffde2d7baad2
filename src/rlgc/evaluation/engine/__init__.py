"""The batched engine: runs attacks against a detector and enforces their budgets."""
