"""Failures that end a command with one message and no traceback."""


class UserError(Exception):
    """Something the user can mend. The message names the cause and the remedy."""

    exit_status = 1


class ConfigError(UserError):
    """The configuration, or a file that it names, is wrong."""

    exit_status = 78


class DeviceError(UserError):
    """No usable OpenCL device, or one that failed."""
