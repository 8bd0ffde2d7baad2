"""Supervised and adversarial training of detectors, and the training of surrogate models."""
