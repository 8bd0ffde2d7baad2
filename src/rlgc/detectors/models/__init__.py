"""The networks of the built-in detectors. Their attribute names are state_dict keys of stored weights."""
