"""Loading, pairing and validating images and masks; corruptions; forgery synthesis."""
