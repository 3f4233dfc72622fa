"""What `output.curve` costs: `python -m benchmarks.curve`. One push output by itself, and a pyzmq reader."""

import asyncio
import multiprocessing
import statistics
import tempfile
import time
from pathlib import Path

import zmq
import zmq.auth

from ingestd.config.access import OutputCurve
from ingestd.config.endpoint import Endpoint
from ingestd.output.outlet import OutgoingMessages
from ingestd.output.push_outlet import PushOutlet
from ingestd.receive import zmtp
from testbed.daemon import free_address

COUNT_BY_SIZE = {1000: 20_000, 100_000: 1000, 4_000_000: 30}
REPEATS = 3


def read(address, secret_file, count, seconds):
    with zmq.Context() as context, context.socket(zmq.PULL) as reader:
        if secret_file:  # one pair of keys serves both sides
            public, reader.curve_secretkey = zmq.auth.load_certificate(secret_file)
            reader.curve_serverkey = reader.curve_publickey = public
        reader.connect(address)
        reader.recv_multipart(copy=False)
        began = time.perf_counter()
        for _ in range(count):
            reader.recv_multipart(copy=False)
        seconds.value = time.perf_counter() - began


async def send_by_outlet(address, secret_file, messages, reader):
    curve = secret_file and OutputCurve(key=secret_file, readers=secret_file.parent / "readers")
    outlet = PushOutlet(Endpoint.parse(address), "output.push", curve)
    for parts in messages:
        outlet.put(OutgoingMessages(zmtp.encode_parts(parts)))
    serving = asyncio.create_task(outlet.serve())
    await asyncio.to_thread(reader.join)
    serving.cancel()


async def send_by_libzmq(address, secret_file, messages, reader):
    with zmq.Context() as context, context.socket(zmq.PUSH) as sender:
        sender.curve_server, sender.curve_secretkey = True, zmq.auth.load_certificate(secret_file)[1]
        sender.bind(address)
        for parts in messages:
            sender.send_multipart(parts, copy=False)
        reader.join()


def measure(send, secret_file, size, count):
    """Messages a second, and the sending process's CPU seconds for each."""
    processes = multiprocessing.get_context("spawn")
    address, seconds = free_address(), processes.Value("d")
    reader = processes.Process(target=read, args=(address, secret_file, count, seconds))
    reader.start()
    used_s = time.process_time()
    asyncio.run(send(address, secret_file, [[b"result/iq/", b"{}", bytes(size)]] * (count + 1), reader))
    return count / seconds.value, (time.process_time() - used_s) / (count + 1)


def main():
    with tempfile.TemporaryDirectory() as folder:
        public_file, secret_file = map(Path, zmq.auth.create_certificates(folder, "both"))
        Path(folder, "readers").mkdir()
        public_file.rename(Path(folder, "readers", public_file.name))
        ways = {
            "plain": (send_by_outlet, None),
            "output.curve": (send_by_outlet, secret_file),
            "libzmq's own PUSH with CURVE": (send_by_libzmq, secret_file),
        }
        for size, count in COUNT_BY_SIZE.items():
            for name, way in ways.items():
                runs = [measure(*way, size, count) for _ in range(REPEATS)]
                rate, cpu_s = map(statistics.median, zip(*runs, strict=True))
                figures = f"{rate * size / 1e6:>6,.0f} MB/s  {cpu_s * 1e6:>7,.0f} us of CPU"
                print(f"{size:>9,} bytes  {figures}  {name}")


if __name__ == "__main__":
    main()
