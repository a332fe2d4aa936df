"""Recipes that rebuild the bundled models. They need PyTorch and are not in the wheel."""
