from importlib.metadata import version

import ingestd
from tests.commands import Command


def test_the_version_is_that_of_the_installed_package():
    with Command("--version") as command:
        assert command.finish() == (f"ingestd {version('ingestd')}\n", "")
    assert ingestd.__version__ == version("ingestd")


def test_the_help_still_describes_the_program():
    with Command("--help") as command:
        output, _ = command.finish()
    assert "Detector frames from ZeroMQ" in output
    assert "Print the version" in output
