# Serial crystallography: the Bragg spots of every frame of an EIGER2 1M, and the hits on disk.
# docs/tutorials/serial-crystallography.md runs it against the simulator.

input:
  endpoints: tcp://127.0.0.1:31001  # the detector's stream
corrections:
  mask: calibration/crystal/mask.npy
analyses:
  spots:
    type: peaks
    poni: calibration/crystal/geometry.poni  # or center: [row, column]
    snr: 6  # lower finds weaker spots, and more noise
    min_peaks: 20  # this many spots make a hit
output:
  publish: tcp://127.0.0.1:5560
  files: {folder: data, frames: spots.hit}  # keep the hits only
control: 127.0.0.1:8561
http: 127.0.0.1:8560
