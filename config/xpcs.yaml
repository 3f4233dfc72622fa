# XPCS: the intensity correlation g2 in five rings, as the series' summary and as NXxpcs in config/data.
# The simulator's particles diffuse, with g2 = 1 + exp(-lag * q**2 / 8) for a lag in frames and q in 1/nm.
#
#   ingestd simulate --pattern speckle --write-calibration config/calibration/xpcs
#   ingestd run config/xpcs.yaml
#   ingestd watch --topic summary/
#   ingestd simulate --pattern speckle --count 1024

input:
  endpoints: tcp://127.0.0.1:31001
corrections:
  mask: calibration/xpcs/mask.npy
analyses:
  g2:
    type: xpcs
    poni: calibration/xpcs/geometry.poni  # with edges; or labels: an image of region numbers
    edges: [0.5, 0.8, 1.1, 1.4, 1.7, 2.0]  # q in 1/nm
    levels: 7  # lags up to 448 frames
output:
  publish: tcp://127.0.0.1:5560
  files: {folder: data, name: "xpcs_{series:04}", frames: none}  # the results alone
