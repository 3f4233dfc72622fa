"""Messages of senders that the simulator does not imitate, written out as those senders write them."""

import json

import numpy as np

from ingestd.simulator.compress import compress

FIRST_UDP_PORT = 50001
SLS_END = [b'{"jsonversion":5, "bitmode":0, "fileIndex":0, "data":0, "completeImage":0}\n']


def part(**content):
    return json.dumps(content).encode() + b"\n"


def packed(frame, bits):
    """A frame as slsReceiver sends it. Written pixel by pixel, unlike the code under test."""
    if bits == 4:
        return bytes(high << 4 | low for high, low in frame.reshape(-1, 2).tolist())
    if bits == 12:
        pairs = frame.reshape(-1, 2).tolist()
        return b"".join((first | second << 12).to_bytes(3, "little") for first, second in pairs)
    return frame.astype(f"<u{bits // 8}").tobytes()


def sls_message(frame, index, bits=16, **keys):
    header = {"jsonversion": 5, "bitmode": bits, "fileIndex": 1, "shape": frame.shape[::-1], "data": 1}
    header |= {"frameIndex": index, "frameNumber": index + 1, "completeImage": 1}
    return [part(**header | keys), packed(frame, bits)]


def synchronizer_series(frames, bits=16, lost=(), damaged=(), headers=None, **start):
    """slsFrameSynchronizer's. `frames` is by port and then by frame; `lost` and `damaged` have such pairs.

    `headers` has further keys for each port.
    """
    ports = [FIRST_UDP_PORT + index for index in range(len(frames))]
    start = {"bitmode": bits, "filePath": "/data", "fileName": "run", "fileIndex": 7} | start
    images = [
        [
            piece
            for index, port in enumerate(ports)
            if (index, number) not in lost
            for piece in (
                part(
                    htype="module",
                    port=port,
                    shape=frames.shape[:1:-1],
                    frameIndex=number,
                    completeImage=int((index, number) not in damaged),
                    timestamp=10_000 * number,
                    **(headers[index] if headers else {}),
                ),
                packed(frames[index, number], bits),
            )
        ]
        for number in range(frames.shape[1])
    ]
    return [
        [part(htype="header", udpPorts=[port], **start) for port in ports],
        *images,
        [part(htype="series_end", udpPorts=[port]) for port in ports],
    ]


def adzmq_message(frame, number, encoding="", attributes=b""):
    """areaDetector's plugin sends a whole array's memory, whatever lies behind the compressed bytes."""
    header = (
        f'{{"htype":"array-1.0", "type":"{frame.dtype.name}", "shape":[{frame.shape[0]},{frame.shape[1]}], '
        f'"frame":{number}, "timeStamp":1.5, "encoding":"{encoding}", "ndattr":{{'
    )
    pixels = {"": frame.tobytes(), "bslz4": compress(frame, "bslz4")[12:], "lz4": compress(frame, "lz4")}
    stale = np.random.default_rng(number).bytes(frame.nbytes)
    return [header.encode() + attributes + b"}}", (pixels[encoding] + stale)[: frame.nbytes]]
