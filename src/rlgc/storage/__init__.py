"""Typed, versioned records of runs and weights."""
