"""Short series of small frames from the simulator, in every format and encoding."""

import numpy as np

from ingestd.simulator.streams import FORMATS, make_stream
from tests.formats.senders import adzmq_message, synchronizer_series

_OPTIONS = {
    "dectris-v1": [{"header_detail": "none"}, {}],
    "dectris-v2": [{}, {"channels": 2}],
    "array": [{"dialect": "stins"}, {"dialect": "pyzmq"}],
    "sls": [{}],
}


def series():
    """Lists of messages."""
    frames = np.arange(2 * 3 * 7, dtype="u2").reshape(2, 3, 7)
    appendix = {"monitor": -300, "motors": {"x": 0.5}}
    for name, kind in FORMATS.items():
        for encoding in kind.encodings:
            for options in _OPTIONS[name]:
                yield list(make_stream(name, frames, encoding, appendix=appendix, **options).messages())
        if name.startswith("dectris"):
            yield list(make_stream(name, frames, mask=frames[0] % 2).messages())
    yield synchronizer_series(frames[None])
    yield [adzmq_message(frames[0], 0, encoding, b'"a":nan,"b":\x01') for encoding in ("", "bslz4", "lz4")]
