"""Answers that are a detector's boxes, judged by the question that the user asks of them."""
