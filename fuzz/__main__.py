"""`python -m fuzz TARGET [libFuzzer's options] [a saved failure]`. Corpus and failures go to build/fuzz."""

import hashlib
import importlib
import os
import sys
from pathlib import Path

import atheris

FOLDER = Path("build/fuzz")
IN_PYTHON = ("handshake", "cbor", "parser")


def _arguments(name, seeds, options):
    corpus = FOLDER / name
    corpus.mkdir(parents=True, exist_ok=True)
    for seed in seeds():
        (corpus / hashlib.sha256(seed).hexdigest()).write_bytes(seed)
    inputs = [str(corpus)] if all(option.startswith("-") for option in options) else []
    return [name, f"-artifact_prefix={corpus}-", "-timeout=30", *options, *inputs]


def main():
    name, *options = sys.argv[1:] or [""]
    with atheris.instrument_imports(include=["ingestd.formats", "ingestd.receive"]):
        from fuzz import compiled

        target = importlib.import_module(f"fuzz.{name}") if name in IN_PYTHON else None
    if target:
        atheris.Setup(_arguments(name, target.seeds, options), target.check)
        atheris.Fuzz()
    elif name in compiled.SEEDS:
        arguments = _arguments(name, compiled.SEEDS[name], options)
        os.execv(compiled.build(name, FOLDER), arguments)
    else:
        sys.exit(f"{__doc__}\nTargets: {', '.join([*IN_PYTHON, *compiled.SEEDS])}")


main()
