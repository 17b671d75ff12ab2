import os

import pytest

from installing import hub, small_drive, tiny_source, two_bit_source  # noqa: F401


@pytest.fixture(autouse=True)
def never_the_real_hub(hub):  # noqa: F811
    pass


@pytest.fixture(autouse=True)
def no_waiting_for_the_drive(monkeypatch):
    """Only a power cut would show the difference, and test_mac.py simulates those. Scripts still sync."""
    monkeypatch.setattr(os, "fsync", os.fstat)
