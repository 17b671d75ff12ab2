from runkit import builtin_layers  # noqa: F401
