from contextlib import ExitStack

import pytest

from tests.emulator.cache import RELEASES
from tests.emulator.server import PACKAGE, Server
from tests.emulator.shapes import EQUIPPED, GPUS, TWO_SOCKETS


def pytest_generate_tests(metafunc):
    """A test runs on each release, unless it is marked as sampled on some of them."""
    if "release" in metafunc.fixturenames:
        sampled = metafunc.definition.get_closest_marker("sampled")
        everywhere = not sampled or metafunc.config.getoption("all_releases")
        metafunc.parametrize("release", RELEASES if everywhere else sampled.args)


@pytest.fixture
def boot():
    """Starts guests, and throws them away after the test."""
    assert PACKAGE.exists(), "build the package first: make deb"
    with ExitStack() as guests:
        yield lambda release, shape=TWO_SOCKETS, saved=None: guests.enter_context(
            Server(release, shape, saved)
        )


@pytest.fixture
def server(boot, release):
    return boot(release)


@pytest.fixture
def programs(boot, release):
    """It has two GPUs, and the real programs of the recipes."""
    return boot(f"{release}+programs", GPUS)


@pytest.fixture
def equipped(boot, release):
    return boot(release, EQUIPPED)


@pytest.fixture
def quiet_server(server):
    """Without irqbalance, IRQs stay where a rollback puts them."""
    server.run("systemctl stop irqbalance")
    return server


@pytest.fixture
def trixie(boot):
    return boot("trixie")
