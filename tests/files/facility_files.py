"""HDF5 files in the layouts that detectors and facilities write."""

import h5py
import hdf5plugin
import numpy as np


def write(path, items):
    """`items` maps a path to values, a link or a virtual layout, and `PATH@NAME` to an attribute."""
    with h5py.File(path, "w") as file:
        for key, value in items.items():
            place, _, attribute = key.partition("@")
            if attribute:
                (file[place] if place in file else file.require_group(place)).attrs[attribute] = value
            elif isinstance(value, h5py.VirtualLayout):
                file.create_virtual_dataset(place, value)
            else:
                file[place] = value
    return path


def virtual(shape, dtype, *sources):
    """Sources end to end, each as its file's name, its dataset's, and its shape."""
    layout, row = h5py.VirtualLayout(shape, dtype), 0
    for file_name, name, source_shape in sources:
        layout[row : row + source_shape[0]] = h5py.VirtualSource(file_name, name, source_shape)
        row += source_shape[0]
    return layout


def write_channels(master, frames, more=None):
    """DECTRIS's format of 2024, with two data files. Channel k has its k-th diagonal masked."""
    _, count, rows, columns = frames.shape
    sources = []
    for number, part in enumerate(np.array_split(frames, 2), 1):
        name = master.name.replace("master", f"data_{number:06}")
        with h5py.File(master.with_name(name), "w") as file:
            storage = {"chunks": (1, 1, rows, columns), **hdf5plugin.Bitshuffle()}
            file.create_dataset("entry/data/data", data=part, **storage)
        sources.append((name, "entry/data/data", part.shape))
    names = [f"threshold_{index + 1}" for index in range(count)]
    items = {
        "entry/data/data": virtual(frames.shape, frames.dtype, *sources),
        "entry/data/channel": names,
        "entry/data@NX_class": "NXdata",
        "entry/data@signal": "data",
        "entry/data@axes": ["image_id", "channel", ".", "."],
    }
    for index, name in enumerate(names):
        group = f"entry/instrument/detector/{name}_channel"
        items[f"{group}/pixel_mask"] = 16 * np.eye(rows, columns, index, "u4")
        items[f"{group}/threshold_energy"] = 4000.0 * (index + 1)
    return write(master, items | (more or {}))
