"""Object detectors: from an export's raw outputs to boxes in the caller's pixels."""
