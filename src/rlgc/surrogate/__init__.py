"""Surrogate models: local networks that imitate the detector, so that a black-box attack can use their gradients."""
