"""`ingestd keys`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from ingestd.errors import UserError


def keys(
    name: Annotated[Path, typer.Argument(help="Whose keys they are, such as daemon or keys/alice.")],
) -> None:
    """Make a pair of ZeroMQ certificates for output.curve: NAME.key to hand out, NAME.key_secret to keep."""
    import zmq

    from ingestd.config.certificates import PUBLIC_SUFFIX, SECRET_SUFFIX

    if name.is_dir():
        raise UserError(f"{name} is a folder; add a name, as in {name / 'alice'}")
    stem = str(name).removesuffix(SECRET_SUFFIX).removesuffix(PUBLIC_SUFFIX)
    public_file, secret_file = Path(stem + PUBLIC_SUFFIX), Path(stem + SECRET_SUFFIX)
    public, secret = (key.decode() for key in zmq.curve_keypair())
    # pyzmq's own function would overwrite files, and let every user read the secret.
    body = f'metadata\ncurve\n    public-key = "{public}"\n'
    _create(secret_file, f'# ZeroMQ CURVE secret certificate\n{body}    secret-key = "{secret}"\n', 0o600)
    try:
        _create(public_file, f"# ZeroMQ CURVE public certificate\n{body}", 0o644)
    except UserError:
        secret_file.unlink()
        raise
    print(f"Wrote {public_file}, to hand out, and {secret_file}, to keep to yourself")


def _create(file: Path, text: str, mode: int) -> None:
    try:
        with open(file, "x", opener=lambda path, flags: os.open(path, flags, mode)) as stream:
            stream.write(text)
    except FileExistsError:
        raise UserError(f"{file} exists already; choose another name, or remove it") from None
    except OSError as error:
        raise UserError(f"cannot write {file}: {error.strerror}") from None
