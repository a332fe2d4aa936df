"""Requests and answers as bytes: what every handler is written against."""
