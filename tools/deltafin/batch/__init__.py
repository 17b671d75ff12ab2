"""A file of prompts through the engine, with results that survive any stop."""
