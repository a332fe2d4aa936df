"""`keepgate init`: from a model file to a first config."""
