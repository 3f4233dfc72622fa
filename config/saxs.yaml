# Solution SAXS: each frame is divided by its monitor, the series is averaged, and the buffer is subtracted.
# The simulator's sample is spheres with a radius of 3 nm, in a weaker beam than its buffer had.
#
#   ingestd simulate --pattern buffer --write-calibration config/calibration/saxs
#   ingestd run config/saxs.yaml
# In another terminal, first the buffer:
#   id=$(ingestd prepare --name buffer)
#   ingestd simulate --pattern buffer --count 40 --monitor 1
#   ingestd wait $id
# Then the sample, and its curve for SasView or ATSAS. A second try needs new names, or an empty config/data.
#   id=$(ingestd prepare --name spheres --set analyses.iq.background=data/buffer.nxs)
#   ingestd simulate --pattern spheres --count 40 --monitor 0.7
#   ingestd wait $id
#   ingestd export config/data/spheres.nxs config/data/spheres.dat --unit q_A^-1

input:
  endpoints: tcp://127.0.0.1:31001
  frame_fields: {i0: user_data.i0}  # or from another sender, with input.streams
corrections:
  mask: calibration/saxs/mask.npy
analyses:
  iq:
    type: azimuthal
    poni: calibration/saxs/geometry.poni
    bins: 100
    radial_range: [0.1, 2.6]  # fixed, so that buffer and sample share their axis
    normalize: i0
    average: true
control: 127.0.0.1:8561  # for prepare and wait
output:
  publish: tcp://127.0.0.1:5560
  files: {folder: data}
