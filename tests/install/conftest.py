import pytest

from installing import hub, small_drive  # noqa: F401


@pytest.fixture(autouse=True)
def never_the_real_hub(hub):  # noqa: F811
    pass
