"""The hub and its devices, as real processes: under faults, and under load."""
