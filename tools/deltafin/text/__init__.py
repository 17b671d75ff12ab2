"""Text to token ids and back: the tokenizer, the chat prompt, the reply parser and constrained output."""
