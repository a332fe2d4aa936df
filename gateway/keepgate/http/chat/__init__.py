"""The chat-completions API, as OpenAI's clients speak it."""
