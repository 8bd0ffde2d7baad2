"""From aggregated metrics to verdict lines, validity warnings and advice."""
