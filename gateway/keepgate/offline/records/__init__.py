"""Files of records, examples and labels: reading them as people save them, and writing them."""
