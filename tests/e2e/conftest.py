from contextlib import ExitStack

import pytest
from harness import World


@pytest.fixture
def world(tmp_path):
    with ExitStack() as exits:
        yield World(tmp_path, exits)


@pytest.fixture
def gateway(world):
    return world.gateway()
