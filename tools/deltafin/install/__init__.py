"""The weights under the root: planning, downloading, checking and converting them, and opening them for the engine."""
