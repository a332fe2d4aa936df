"""Running a model over labelled examples, to make records."""
