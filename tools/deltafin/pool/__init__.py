"""Several machines as one: a head that keeps the spine and the sequences, and workers that hold experts."""
