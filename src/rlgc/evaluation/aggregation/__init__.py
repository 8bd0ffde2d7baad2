"""From per-image results to the metrics of a run's summary."""
