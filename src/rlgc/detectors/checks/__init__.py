"""Sanity checks of a detector's input/output config, run before every audit and training."""
