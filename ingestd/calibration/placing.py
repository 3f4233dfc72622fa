"""Lays out a PSI detector's ports, by their headers or by `detector.modules`."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ingestd.calibration.assembly import Assembly, Module, Pair, Port
from ingestd.config.detector import MAX_PORTS, Detector, Placement

# The values of `detType`.
EIGER, JUNGFRAU = 1, 3
_EIGER_PORT = (256, 512)
# For each shape of a JUNGFRAU's or an EIGER's ports, how many of them make a module, down and across.
_MODULE_PARTS = {(512, 1024): (1, 1), (256, 1024): (2, 1), _EIGER_PORT: (2, 2)}
_MOST_PIXELS = 1 << 27


class PortHeader(NamedTuple):
    """What a port's headers say of it. None stands for what they leave out."""

    cell: Pair | None = None
    """`row` and `column`."""
    flips_rows: bool = False
    detector_type: int | None = None


class Placed(NamedTuple):
    assembly: Assembly | None
    """None if the frame would be too large."""
    warnings: list[str]


def module_of(
    port_shape: Pair, bits: int = 16, detector_type: int | None = None, *, is_quad: bool = False
) -> Module:
    parts = _MODULE_PARTS.get(port_shape) if detector_type in (None, EIGER, JUNGFRAU) else None
    if parts is None:
        return Module(port_shape, bits=bits)
    return Module(port_shape, (2, 1) if is_quad else parts, True, port_shape != _EIGER_PORT, bits)


def place_ports(
    settings: Detector, module: Module, grid: Pair | None, headers: Mapping[str, PortHeader]
) -> Placed:
    """`grid` is the number of ports down and across. `headers` has all ports, in the sender's order.

    What cannot be followed is replaced, with a warning, so that the frames still reach the disk.
    """
    warnings = []
    if grid is None or not len(headers) <= math.prod(grid) <= MAX_PORTS:
        claimed = [header.cell for header in headers.values() if header.cell]
        grid = _least_grid(module, len(headers), claimed)
    cells, doubtful = _cells(module, grid, headers)
    ports = [
        _in_grid(settings, module, cells[name])._replace(name=name, flips_rows=_flips(module, header))
        for name, header in headers.items()
    ]
    corners = [_in_grid(settings, module, (grid[0] - 1, grid[1] - 1))]
    if settings.modules != "auto":
        if cause := _misplacement(module, ports, settings.modules):
            warnings.append(
                f"detector.modules {cause}, so the ports are placed by their headers. Correct it."
            )
        else:
            ports, corners, doubtful = _as_listed(ports, settings.modules), [], []
    if doubtful:
        warnings.append(
            f"The headers of port {', '.join(doubtful)} give no row and column of its own, so it is placed "
            "by its order among the ports. Check the image, and list the places in detector.modules."
        )
    shape = _extent(module, ports + corners)
    assembly = Assembly(shape, module, tuple(ports), settings.double_pixels)
    return Placed(assembly if math.prod(shape) <= _MOST_PIXELS else None, warnings)


def _misplacement(module: Module, ports: Sequence[Port], listed: Sequence[Placement]) -> str | None:
    """Why these ports cannot lie in the listed places, if they cannot."""
    if len(listed) != len(ports):
        return f"has {len(listed)} entries for {len(ports)} ports"
    placed = _as_listed(ports, listed)
    for pair in itertools.combinations(placed, 2):
        ends = zip(*(_extent(module, [port]) for port in pair), strict=True)
        starts = zip(*(port.origin for port in pair), strict=True)
        if all(max(start) < min(end) for start, end in zip(starts, ends, strict=True)):
            rows, columns = module.shape_of(pair[0])
            return f"lets port {pair[0].name}, which takes up {rows} x {columns}, overlap port {pair[1].name}"
    return f"makes a frame of over {_MOST_PIXELS} pixels" if _is_too_large(module, placed) else None


def likely_assembly(
    settings: Detector, names: Sequence[str], file_shapes: set[Pair], frame_shapes: set[Pair]
) -> Assembly | None:
    """How a JUNGFRAU's or an EIGER's ports may lie, before a header has come. None if no way fits the files.

    Each of `file_shapes` is a port's or the frame's. `frame_shapes` are the frame's.
    """
    headers = dict.fromkeys(names, PortHeader())
    for module in map(module_of, _MODULE_PARTS if file_shapes or frame_shapes else ()):
        for across in range(module.parts[1], len(names) + 1, module.parts[1]):
            assembly, warnings = place_ports(settings, module, (len(names) // across, across), headers)
            if (
                assembly
                and not warnings
                and (file_shapes - {module.port_shape}) | frame_shapes <= {assembly.shape}
            ):
                return assembly
    return None


def _least_grid(module: Module, count: int, claimed: list[Pair]) -> Pair:
    """The grid that the claimed cells span, or else one column of modules, which is the sender's default."""
    if claimed:
        down, across = (max(numbers) + 1 for numbers in zip(*claimed, strict=True))
        if (down := max(down, -(-count // across))) * across <= MAX_PORTS:
            return down, across
    across = min(module.parts[1], count)
    return -(-count // across), across


def _cells(
    module: Module, grid: Pair, headers: Mapping[str, PortHeader]
) -> tuple[dict[str, Pair], list[str]]:
    """Each port's cell, and the ports that have sent headers and yet needed a guess."""
    (down, across), width = grid, module.parts[1]
    # Modules are numbered down the columns, and an EIGER has two ports side by side.
    free = sorted(itertools.product(range(down), range(across)), key=lambda cell: (cell[1] // width, *cell))
    cells = {}
    for name, header in headers.items():
        if header.cell in free:
            cells[name] = free.pop(free.index(header.cell))
    rest = [name for name in headers if name not in cells]
    doubtful = [name for name in rest if headers[name].cell and down * across > 1]
    return cells | dict(zip(rest, free, strict=False)), doubtful


def _in_grid(settings: Detector, module: Module, cell: Pair) -> Port:
    origin, parts = [], []
    for axis, count in enumerate(module.parts):
        number, part = divmod(cell[axis], count)
        origin.append(
            number * (module.start_of(axis, count) + settings.gaps[axis]) + module.start_of(axis, part)
        )
        parts.append(part)
    return Port("", (origin[0], origin[1]), (parts[0], parts[1]))


def _flips(module: Module, header: PortHeader) -> bool:
    """A JUNGFRAU also sends `flipRows`, but has already done so."""
    is_eiger = header.detector_type == EIGER or (
        not header.detector_type and module.port_shape == _EIGER_PORT
    )
    return header.flips_rows and is_eiger


def _as_listed(ports: Sequence[Port], listed: Sequence[Placement]) -> list[Port]:
    return [
        port._replace(origin=place.origin, turns=place.rotate // 90)
        for port, place in zip(ports, listed, strict=True)
    ]


def _extent(module: Module, ports: Sequence[Port]) -> Pair:
    rows, columns = (
        max(port.origin[axis] + module.shape_of(port)[axis] for port in ports) for axis in (0, 1)
    )
    return rows, columns


def _is_too_large(module: Module, ports: Sequence[Port]) -> bool:
    return math.prod(_extent(module, ports)) > _MOST_PIXELS
