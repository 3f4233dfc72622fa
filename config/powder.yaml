# Powder diffraction: a pattern for every frame of an EIGER2 1M, and their average.
# docs/tutorials/powder.md runs it against the simulator.

input:
  endpoints: tcp://127.0.0.1:31001  # the detector's stream
corrections:
  mask: calibration/powder/mask.npy  # non-zero is bad; dark and flat go here too
analyses:
  iq:
    type: azimuthal
    poni: calibration/powder/geometry.poni
    unit: 2th_deg
    radial_range: [2, 42]
    bins: 1000
    average: true  # also one pattern for the whole series
output:
  publish: tcp://127.0.0.1:5560  # live results
  files: {folder: data}  # frames and results
control: 127.0.0.1:8561  # for `ingestd prepare` and `ingestd wait`
http: 127.0.0.1:8560  # the dashboard
