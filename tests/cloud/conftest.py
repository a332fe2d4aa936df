import pytest

from support.clouds import FaultyCloud


@pytest.fixture
def cloud():
    with FaultyCloud() as cloud:
        yield cloud
