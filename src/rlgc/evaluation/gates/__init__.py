"""Pass/fail decisions on a finished run, for CI."""
