"""How honest a confidence is: the figures, and their terminal, JSON and HTML forms."""
