"""Deltafin runs Kimi K3 on one ordinary computer by streaming its weights."""

__version__ = "0.1.0"
