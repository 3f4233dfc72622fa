import contextlib
import gc
import itertools
import os

import pytest
import zmq

from ingestd.device.loader import prepare_opencl_environment
from testbed.launch import allow_forking
from tests.commands import Publisher, open_socket
from tests.harness import DEVICE, Daemon

# Or bitshuffle's threads spin after each call, on cores that other tests need.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
prepare_opencl_environment()
allow_forking()

_HAS_FAILED = pytest.StashKey[bool]()


def pytest_collection_finish():
    # Or every full collection would go through all of SciPy and pyFAI again.
    gc.collect()
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed:
        item.stash[_HAS_FAILED] = True
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item):
    """After a failure, tear down the fixtures of every scope, so that the next test gets new ones.

    A failed test may leave a shared daemon with an open series or unread results. The fixtures that it did
    not use go too, because shared ones rely on each other: `series_numbers` must not start again while a
    daemon that has seen its numbers lives on.
    """
    try:
        return (yield)
    except BaseException:
        item.stash[_HAS_FAILED] = True
        raise
    finally:
        if _HAS_FAILED in item.stash:
            # This is what pytest does after the last test. It has no public name.
            item.session._setupstate.teardown_exact(None)


@pytest.fixture(scope="session", autouse=DEVICE == "oclgrind")
def tight_buffers():
    """Oclgrind's time grows with the size of all buffers, and it sees an overrun only beyond their ends."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ingestd.files.processing.workspace._LEAST_BYTES", 4 << 10)
        patch.setattr("ingestd.device.reencoder._CPU_STEP_BYTES", 256 << 10)
        patch.setattr("ingestd.device.reencoder._GPU_STEP_BYTES", 256 << 10)
        yield


@pytest.fixture
def start_daemon(tmp_path):
    """Starts daemons that end with the test. Relative file names start at `tmp_path`."""
    with contextlib.ExitStack() as running:
        yield lambda **sections: running.enter_context(Daemon(tmp_path, **sections))


@pytest.fixture(scope="session")
def series_numbers():
    """For tests that share a daemon."""
    return itertools.count(100)


@pytest.fixture(scope="session")
def cl_device():
    from ingestd.device.choice import choose_device

    return choose_device(DEVICE)


@pytest.fixture
def publisher():
    with open_socket(zmq.XPUB, xpub_verbose=1, xpub_nodrop=1) as socket:
        yield Publisher(socket)


@pytest.fixture
def pusher():
    with open_socket(zmq.PUSH) as socket:
        yield Publisher(socket)
