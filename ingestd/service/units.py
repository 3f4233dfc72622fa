"""The unit files in systemd/, with their paths adapted to the running installation."""

import json
import os
import stat
import subprocess
import sys
from pathlib import Path

from ingestd.errors import UserError

_PACKAGE = Path(__file__).resolve().parent.parent
# The templates lie inside the package when it is installed, and beside it in a checkout.
_TEMPLATES = _PACKAGE / "systemd" if (_PACKAGE / "systemd").is_dir() else _PACKAGE.parent / "systemd"
_TEMPLATE_PYTHON = "/opt/ingestd/bin/python"
# What ProtectHome and PrivateTmp replace with empty folders.
_HIDDEN = [Path(name) for name in ("/home", "/root", "/run/user", "/tmp", "/var/tmp")]
_ASK_PATHS = "import ingestd, json, sys; print(json.dumps([ingestd.__file__, *sys.path]))"


def service_files() -> dict[Path, str]:
    """The contents of the files to install, keyed by their paths relative to the root folder."""
    return {
        Path("etc/systemd/system/ingestd@.service"): service_unit(),
        Path("etc/systemd/system/ingestd-gpu.service"): (_TEMPLATES / "ingestd-gpu.service").read_text(),
        Path("etc/sysusers.d/ingestd.conf"): (_TEMPLATES / "ingestd.sysusers").read_text(),
    }


def service_unit() -> str:
    if set(sys.executable) & set("\"'\\"):
        raise UserError(f"systemd cannot run {sys.executable}; install in a path without quotes or \\")
    unit = (_TEMPLATES / "ingestd@.service").read_text()
    unit = unit.replace(f"ExecStart={_TEMPLATE_PYTHON}", f"ExecStart={_quoted(sys.executable)}")
    binds = "".join(f"BindReadOnlyPaths={_quoted(str(folder))}\n" for folder in _folders_to_bind())
    return unit.replace("ProtectHome=tmpfs\n", f"ProtectHome=tmpfs\n{binds}")


def inaccessible_folders() -> list[Path]:
    """Folders on the way to this installation that the service's user may not enter."""
    bound = _folders_to_bind()
    return sorted(
        {
            step
            for folder in _needed_folders()
            for step in (folder, *folder.parents)
            # Skip the parents of a bind mount: systemd creates them itself, open to all users.
            if not any(step in mount.parents for mount in bound) and not step.stat().st_mode & stat.S_IXOTH
        }
    )


def _folders_to_bind() -> list[Path]:
    hidden = [folder for folder in _needed_folders() if any(top in folder.parents for top in _HIDDEN)]
    return sorted(folder for folder in hidden if not any(other in folder.parents for other in hidden))


def _needed_folders() -> set[Path]:
    folders = {Path(sys.prefix), Path(sys.base_prefix), _PACKAGE.parent, *_import_folders()}
    python = Path(sys.executable)
    while python.is_symlink():
        python = Path(os.path.normpath(python.parent / python.readlink()))
        folders.add(python.parent)
    return {form for folder in folders if folder.is_dir() for form in (folder, folder.resolve())}


def _import_folders() -> list[Path]:
    """The `sys.path` that the service will have. Raises UserError if this ingestd is not on it.

    The service runs without this user's site-packages, environment variables or working folder.
    """
    answer = subprocess.run([sys.executable, "-I", "-c", _ASK_PATHS], capture_output=True, check=False)
    package, *folders = [""] if answer.returncode else json.loads(answer.stdout.splitlines()[-1])
    if not package or Path(package).resolve().parent != _PACKAGE:
        raise UserError(
            f"a service would not find the ingestd in {_PACKAGE.parent}, which only your user or shell "
            f"adds to {sys.executable}; install it in a virtual environment"
        )
    return [Path(folder) for folder in folders]


def _quoted(path: str) -> str:
    escaped = path.replace("%", "%%")
    if not set(path) & set(" \t\"'\\:"):
        return escaped
    return '"' + escaped.replace("\\", "\\\\").replace('"', '\\"') + '"'
