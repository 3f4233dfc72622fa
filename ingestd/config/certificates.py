"""ZeroMQ certificate files, as `ingestd keys`, pyzmq and CZMQ write them. No message here shows a key."""

import os
import re
import struct
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import zmq
from zmq.utils import z85

from ingestd.config.text import read_text
from ingestd.errors import ConfigError

PUBLIC_SUFFIX, SECRET_SUFFIX = ".key", ".key_secret"

_Z85 = r"[0-9a-zA-Z.\-:+=^!/*?&<>()\[\]{}@%$#]"
Z85_KEY = re.compile(f"{_Z85}{{40}}")
# The character before a key is a quotation mark, which a mail program may have curled.
_QUOTED_KEY = re.compile(f"(?:(?!{_Z85}).)?({Z85_KEY.pattern})(?!{_Z85})")


@dataclass(frozen=True)
class Certificate:
    """Its keys have 32 bytes each."""

    public: bytes
    secret: bytes | None = field(repr=False)


class AllowList(NamedTuple):
    names: dict[bytes, str]
    """Each public key, with the name of its file."""
    problems: list[str]


def check_is_no_key(given: object) -> None:
    """Raise ValueError for a key in the place of a file's name, which other messages would repeat."""
    text = str(given).strip()
    if Z85_KEY.fullmatch(text) and PUBLIC_SUFFIX not in text and not os.path.lexists(text):
        raise ValueError("expected a certificate file, as `ingestd keys NAME` makes it, not a key itself")


def read_certificate(file: Path) -> Certificate:
    """Raises ConfigError. pyzmq's reader fails on UTF-16, and passes a damaged key on."""
    text = read_text(file)
    public, secret = (_key_in(text, kind, file) for kind in ("public", "secret"))
    if public is None:
        raise ConfigError(
            f"{file} is no ZeroMQ certificate: it has no public-key line; `ingestd keys NAME` makes one"
        )
    if secret and z85.decode(zmq.curve_public(z85.encode(secret))) != public:
        raise ConfigError(f"the two keys in {file} are not a pair; make new ones with `ingestd keys NAME`")
    return Certificate(public, secret)


def read_secret_key(file: Path) -> tuple[bytes, bytes]:
    """The public and the secret key. Raises ConfigError."""
    certificate = read_certificate(file)
    if certificate.secret is None:
        raise ConfigError(f"{file} has only a public key; give {file.stem}{SECRET_SUFFIX} instead")
    return certificate.public, certificate.secret


def read_allow_list(folder: Path) -> AllowList:
    """The certificates in a folder. One that cannot be read admits nobody, and does not affect the others."""
    try:
        files = sorted(file for file in folder.iterdir() if not file.name.startswith("."))
    except OSError as error:
        return AllowList({}, [f"cannot read the folder {folder} ({error.strerror}), so nobody is admitted"])
    names, problems = {}, []
    for file in files:
        try:
            if file.suffix.lower() != PUBLIC_SUFFIX or not file.is_file():
                raise ConfigError(f"{file} is not a public certificate named NAME{PUBLIC_SUFFIX}")
            certificate = read_certificate(file)
        except (ConfigError, OSError) as error:
            problems.append(f"a file is ignored: {error}")
            continue
        names[certificate.public] = file.stem
        if certificate.secret:
            problems.append(
                f"{file} holds a secret key, which only its reader should have; use the public file"
            )
    if not names:
        problems.append(
            f"{folder} has no certificate, so nobody is admitted; copy each reader's NAME.key there"
        )
    return AllowList(names, problems)


def _key_in(text: str, kind: str, file: Path) -> bytes | None:
    values = re.findall(rf"(?m)^\s*{kind}-key\s*=[^\S\n]*(.*)", text)
    if not values:
        return None
    if len(values) > 1:
        raise ConfigError(f"{file} has {len(values)} {kind} keys; keep each certificate in a file of its own")
    try:
        if found := _QUOTED_KEY.match(values[0]):
            return bytes(z85.decode(found[1].encode()))
    except struct.error:  # five characters that stand for more than 32 bits
        pass
    raise ConfigError(f"the {kind} key in {file} is not 40 characters of Z85; copy the file again")
