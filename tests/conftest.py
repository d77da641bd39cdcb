import pytest

pytest.register_assert_rewrite("tests.emulator", "tests.support")
