"""From an example as its caller holds it to the tensors that the model takes."""
