"""Changing the set that a cascade serves with: in shadow first, then in force, and back."""
