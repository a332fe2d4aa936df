"""How much a learned head keeps, and whether its promise holds: the tables of docs/learning.md."""
