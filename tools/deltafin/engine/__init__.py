"""The stepping engine: sequences, their scheduler, shared passes, sampling, drafts and saved state."""
