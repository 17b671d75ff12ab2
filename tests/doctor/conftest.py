from doctoring import examine_quickly  # noqa: F401
from installing import hub  # noqa: F401
