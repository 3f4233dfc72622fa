"""The kernels in a user's OpenCL file, and their parameters.

They are parsed from the source, since drivers do not report parameter names for a program from a cache.
"""

import re
from dataclasses import dataclass
from pathlib import Path

from ingestd.errors import ConfigError

DTYPES = {
    "char": "int8",
    "uchar": "uint8",
    "short": "int16",
    "ushort": "uint16",
    "int": "int32",
    "uint": "uint32",
    "long": "int64",
    "ulong": "uint64",
    "float": "float32",
}

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_ATTRIBUTE = re.compile(r"__attribute__\s*\(\((?:[^()]|\([^()]*\))*\)\)")
_KERNEL = re.compile(r"\b(?:__)?kernel\s+void\s+(\w+)\s*\(([^()]*)\)")
_QUALIFIERS = frozenset({"global", "constant", "const", "restrict", "volatile", "*"})


@dataclass(frozen=True)
class Parameter:
    name: str
    type: str
    """A key of DTYPES."""
    is_pointer: bool
    is_writable: bool
    place: str
    """file:line."""


class KernelFile:
    def __init__(self, path: Path, source: str) -> None:
        self._path = path
        self._text = _ATTRIBUTE.sub(_blank, _COMMENT.sub(_blank, source))
        self._kernels = {match[1]: match for match in _KERNEL.finditer(self._text)}

    @property
    def names(self) -> list[str]:
        return list(self._kernels)

    def place(self, kernel: str) -> str:
        return self._place(self._kernels[kernel].start())

    def parameters(self, kernel: str) -> list[Parameter]:
        """The kernel's parameters after BATCH.

        Raises ConfigError for one that the configuration cannot fill.
        """
        match = self._kernels[kernel]
        first, *declarations = match[2].split(",")
        if first.strip() != "BATCH":
            raise ConfigError(f"{self.place(kernel)}: the first parameter of {kernel} must be BATCH")
        parameters, position = [], match.start(2) + len(first) + 1
        for declaration in declarations:
            indent = len(declaration) - len(declaration.lstrip())
            parameters.append(_parameter(declaration, self._place(position + indent)))
            position += len(declaration) + 1
        return parameters

    def _place(self, position: int) -> str:
        line = self._text.count("\n", 0, position) + 1
        return f"{self._path}:{line}"


def _blank(match: re.Match[str]) -> str:
    return " " + "\n" * match[0].count("\n")


def _parameter(declaration: str, place: str) -> Parameter:
    *words, name = re.findall(r"\w+|\S", declaration) or [""]
    words = [word.removeprefix("__") for word in words]
    type_name = " ".join(word for word in words if word not in _QUALIFIERS).replace("unsigned ", "u")
    is_pointer, in_memory = "*" in words, "global" in words or "constant" in words
    if type_name not in DTYPES or words.count("*") > 1 or is_pointer != in_memory or not name.isidentifier():
        raise ConfigError(
            f"{place}: cannot pass `{' '.join(declaration.split())}`; a parameter is `TYPE name` or "
            f"`global TYPE *name`, with a TYPE from {', '.join(DTYPES)}"
        )
    is_writable = is_pointer and not {"const", "constant"} & set(words[: words.index("*")])
    return Parameter(name, type_name, is_pointer, is_writable, place)
