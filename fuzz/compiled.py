"""The fuzzers that are written in C, under AddressSanitizer and UBSan. They need clang."""

import subprocess
from pathlib import Path

from fuzz import parser
from fuzz.streams import series
from ingestd.receive import zmtp


def _wire_seeds():
    for number, messages in enumerate(series()):
        wire = [piece for message in messages for piece in zmtp.encode_parts(message)]
        wire.insert(2 * (number % 5), zmtp.PING if number % 2 else b"")
        yield bytes([number, number // 2, number // 3, number // 4]) + b"".join(wire)
    for size in (20_000, 70_000, 400_000):
        yield bytes([3, 0, 1, 0]) + zmtp.part_header(size)


def _side_stream_seeds():
    yield b'{"series": 7, "frame": 0, "x": -0.25, "i0": 10412}'
    yield b'{"series": "7", "frame": [1, 2.0, "3"], "x": [1e-3, NaN, null], "\\u00690": null, "a": {}}'
    yield b'{"frame":[0,1,2,3,4,5,6,7,8,9],"x":null}'


SEEDS = {"reader": _wire_seeds, "scanner": parser.seeds, "side_stream": _side_stream_seeds}


def build(name, folder):
    """Returns the program."""
    program, source = folder / f"{name}.out", Path(__file__).with_name(f"{name}.c")
    sanitizers = ["-fsanitize=fuzzer,address,undefined", "-fno-sanitize-recover=all"]
    subprocess.run(["clang", "-g", "-O1", *sanitizers, source, "-o", program, "-lm"], check=True)
    return program
