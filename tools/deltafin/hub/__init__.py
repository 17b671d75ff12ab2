"""Ranges and files over HTTP, from the Hugging Face Hub or a mirror. Nothing here knows of K3."""
