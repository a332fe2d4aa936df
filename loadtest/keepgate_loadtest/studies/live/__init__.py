"""The live figures and the verdict on bursts, skipped labels and few labels."""
