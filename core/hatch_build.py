"""Compiles the core when ingestd is installed: with the system's compiler, or else with one from PyPI."""

import os
import platform
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

CORE = Path(__file__).parent
LIBRARY = "ingestd/receive/libcore.so"
FLAGS = ["-std=gnu11", "-O2", "-fPIC", "-shared", "-fvisibility=hidden", "-pthread"]
SYSTEM_COMPILER = shlex.split(os.environ.get("CC") or "cc")
# A named target keeps Zig from using instructions that only this machine's CPU has.
ZIG = [sys.executable, "-m", "ziglang", "cc", "-target", f"{platform.machine()}-linux-gnu.2.17"]


def _has_compiler():
    """A compiler may be installed without the C library's headers, so it is tried out."""
    probe = [*SYSTEM_COMPILER, *FLAGS, "-x", "c", "-", "-o", os.devnull]
    try:
        return not subprocess.run(
            probe, input=b"#include <stdio.h>\nint x;\n", capture_output=True
        ).returncode
    except OSError:
        return False


class CoreHook(BuildHookInterface):
    def dependencies(self):
        return [] if self._is_built() or _has_compiler() else ["ziglang>=0.13"]

    def initialize(self, version, build_data):
        if not self._is_built():
            library = Path(self.root, LIBRARY)
            # A running daemon may have the old file mapped, so that is replaced and never written to.
            with tempfile.TemporaryDirectory(dir=library.parent) as folder:
                built, compiler = Path(folder, library.name), SYSTEM_COMPILER if _has_compiler() else ZIG
                subprocess.run([*compiler, *FLAGS, CORE / "core.c", "-o", built, "-lm"], check=True)
                built.replace(library)
        build_data["artifacts"].append(f"/{LIBRARY}")
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-{sysconfig.get_platform().replace('-', '_')}"

    def _is_built(self):
        library = Path(self.root, LIBRARY)
        return library.exists() and all(
            source.stat().st_mtime < library.stat().st_mtime for source in CORE.glob("*.[ch]")
        )
