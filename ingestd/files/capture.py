"""Capture files: ZeroMQ messages, one after another."""

import contextlib
import os
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

from ingestd.errors import UserError

# A file without this header begins with a part count. Read as one, the magic would be over a billion, so the
# two kinds of file cannot be confused.
MAGIC = b"ingestd-capture\n"
VERSION = 1

_UINT32 = struct.Struct("<I")
_UINT64 = struct.Struct("<Q")


class CaptureWriter:
    """Makes a new file, never overwriting one."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with self._as_user_errors():
            self._file = path.open("xb")
            self._file.write(MAGIC + _UINT32.pack(VERSION))

    def write(self, parts: Sequence[bytes | memoryview]) -> None:
        with self._as_user_errors():
            self._file.write(_UINT32.pack(len(parts)))
            for part in parts:
                self._file.write(_UINT64.pack(len(part)))
                self._file.write(part)

    def flush(self) -> None:
        with self._as_user_errors():
            self._file.flush()

    def close(self) -> None:
        with self._as_user_errors():
            self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @contextlib.contextmanager
    def _as_user_errors(self) -> Iterator[None]:
        try:
            yield
        except FileExistsError:
            raise UserError(f"{self._path} exists: remove it, or choose another name") from None
        except OSError as error:
            raise UserError(f"cannot write {self._path} ({error.strerror}): choose another place") from error


class CaptureReader:
    """Iterates over the messages of a file with or without the header, and raises where it is damaged."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._file = path.open("rb")
        except OSError as error:
            raise UserError(f"cannot read {path}: {error.strerror}") from error
        self.size = os.fstat(self._file.fileno()).st_size
        #: How far iteration has come, in bytes.
        self.position = 0

    def __iter__(self) -> Iterator[list[bytes]]:
        self.position = self._file.seek(0)
        has_header = self._file.read(len(MAGIC)) == MAGIC
        self.position = self._file.seek(len(MAGIC) if has_header else 0)
        whole_messages = 0
        try:
            if has_header and (version := self._number(_UINT32)) != VERSION:
                raise UserError(
                    f"{self._path} is a capture of version {version}, and this ingestd reads version "
                    f"{VERSION}: upgrade it"
                )
            while self.position < self.size:
                yield self._message()
                whole_messages += 1
        except EOFError:
            if not (has_header or whole_messages):
                raise UserError(
                    f"{self._path} is neither HDF5 nor a capture, or is cut short inside its first message"
                ) from None
            raise UserError(
                f"{self._path} is cut short or damaged after {whole_messages} whole messages: "
                "its recording or copying did not finish"
            ) from None
        if not whole_messages:
            raise UserError(f"{self._path} holds no messages")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()

    def _message(self) -> list[bytes]:
        part_count = self._number(_UINT32)
        if not 0 < part_count * _UINT64.size <= self.size - self.position:
            raise EOFError
        return [self._read(self._number(_UINT64)) for _ in range(part_count)]

    def _number(self, layout: struct.Struct) -> int:
        return int(layout.unpack(self._read(layout.size))[0])

    def _read(self, length: int) -> bytes:
        # Check the length before reading, so that a damaged length cannot cause a huge allocation.
        if length > self.size - self.position or len(content := self._file.read(length)) < length:
            raise EOFError
        self.position += length
        return content
