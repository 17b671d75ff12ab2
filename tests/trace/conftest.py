from installing import hub, two_bit_source  # noqa: F401
from runkit import builtin_layers  # noqa: F401
