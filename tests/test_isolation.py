"""One failure does not spoil the tests that share its fixtures."""

import pytest

CONFTEST = "from tests.conftest import pytest_runtest_makereport, pytest_runtest_teardown"
TESTS = """
import pytest

events = []

@pytest.fixture(scope="{scope}")
def daemon():
    events.append("start")
    yield []
    events.append("stop")

def fail_in(phase):
    assert phase != "{phase}"

@pytest.fixture
def open_series(daemon):
    daemon.append("an open series")
    fail_in("setup")
    yield
    fail_in("teardown")

def test_that_fails(open_series):
    fail_in("call")

def test_the_next_gets_a_new_daemon(daemon):
    assert (daemon, events) == ([], ["start", "stop", "start"])

def test_which_is_shared_again(daemon):
    assert events == ["start", "stop", "start"]
"""


@pytest.mark.parametrize("scope", ["module", "session"])
@pytest.mark.parametrize(
    ("phase", "outcomes"),
    [
        ("setup", {"errors": 1, "passed": 2}),
        ("call", {"failed": 1, "passed": 2}),
        ("teardown", {"errors": 1, "passed": 3}),
    ],
)
def test_shared_fixtures_are_built_anew_after_a_failure(pytester, scope, phase, outcomes):
    pytester.makeconftest(CONFTEST)
    pytester.makepyfile(TESTS.format(scope=scope, phase=phase))
    # The inner run must leave this test's own timeout alone.
    pytester.runpytest("-p", "no:timeout").assert_outcomes(**outcomes)
