"""The backends: the C library and its binding, Metal and Triton."""
