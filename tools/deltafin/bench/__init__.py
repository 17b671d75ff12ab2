"""The benchmark: each section times the product beside its ceiling, in one run, and reports their ratio."""
