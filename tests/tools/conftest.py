import pytest
import zmq

from .support import Publisher, open_socket


@pytest.fixture
def publisher():
    with open_socket(zmq.XPUB, xpub_verbose=1, xpub_nodrop=1) as socket:
        yield Publisher(socket)


@pytest.fixture
def pusher():
    with open_socket(zmq.PUSH) as socket:
        yield Publisher(socket)
