"""`python -m fuzz TARGET [libFuzzer's options] [a saved failure]`. Corpus and failures go to build/fuzz."""

import hashlib
import importlib
import sys
from pathlib import Path

import atheris

TARGETS = ("handshake", "reader", "cbor", "parser")


def main():
    if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
        sys.exit(f"{__doc__}\nTargets: {', '.join(TARGETS)}")
    name, *options = sys.argv[1:]
    with atheris.instrument_imports(include=["ingestd.formats", "ingestd.receive"]):
        target = importlib.import_module(f"fuzz.{name}")
    corpus = Path("build/fuzz") / name
    corpus.mkdir(parents=True, exist_ok=True)
    for seed in target.seeds():
        (corpus / hashlib.sha256(seed).hexdigest()).write_bytes(seed)
    if all(option.startswith("-") for option in options):
        options.append(str(corpus))
    atheris.Setup([sys.argv[0], f"-artifact_prefix={corpus}-", "-timeout=30", *options], target.check)
    atheris.Fuzz()


main()
