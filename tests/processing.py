"""The testbed's `Analyser`, and ways to compare what it returns."""

from testbed.processing import Analyser as Analyser


def corrupt_frames(data):
    return [number for first, last in data.ledger["failed"] for number in range(first, last + 1)]


def bits_of(data):
    """All of a SeriesData's arrays, in a form that is equal only if every bit is."""
    return {
        (kind, table.name, name): (array.dtype, array.shape, array.tobytes())
        for kind, tables in (("result", data.results), ("summary", data.summaries))
        for table in tables
        for name, array in table.items()
    }
