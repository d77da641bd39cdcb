import pytest

pytest.register_assert_rewrite("tests.emulator", "tests.support")


def pytest_addoption(parser):
    parser.addoption("--all-releases", action="store_true", help="run each guest test on all four")
