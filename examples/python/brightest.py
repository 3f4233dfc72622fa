import numpy as np


def analyse(batch):
    """Where each frame is brightest, and its median."""
    flat = batch.pixels.reshape(len(batch.frame), -1)
    row, column = np.unravel_index(np.nanargmax(flat, axis=1), batch.pixels.shape[1:])
    return {"position": np.column_stack([row, column]), "median": np.nanmedian(flat, axis=1)}
