"""From an error budget to certified thresholds."""
