"""Passes, sampling, drafts and saved state: token ids in, token ids out."""
