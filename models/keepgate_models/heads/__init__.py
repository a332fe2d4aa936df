"""Small classifiers that `keepgate learn` fits on a model's features."""
