"""Answers that are any number of labels at once."""
