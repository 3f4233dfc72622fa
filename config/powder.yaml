# Powder diffraction: I(q) of every frame from an EIGER2 1M, and a small image now and then.
#
#   ingestd simulate --pattern powder --shape 1062x1028 --write-calibration config/calibration/powder
#   ingestd run config/powder.yaml
#   ingestd watch --topic result/iq/
#   ingestd simulate --pattern powder --shape 1062x1028 --count 40 --rate 20

input:
  endpoints: tcp://127.0.0.1:31001
corrections:
  mask: calibration/powder/mask.npy  # non-zero is bad; dark and flat go here too
analyses:
  iq:
    type: azimuthal
    poni: calibration/powder/geometry.poni  # from pyFAI-calib2
    bins: 1000
    unit: q_nm^-1
    radial_range: [2, 45]
  totals: {type: stats}
  preview: {type: image, every: 20, bin: 4}
output:
  publish: tcp://127.0.0.1:5560
