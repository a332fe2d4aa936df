"""The gateway as an Open Inference Protocol server."""
