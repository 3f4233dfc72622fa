# Serial crystallography: a list of Bragg spots and a hit flag for every frame of an EIGER2 1M.
# The simulator puts a crystal in every second frame.
#
#   ingestd simulate --pattern crystal --shape 1062x1028 --write-calibration config/calibration/crystal
#   ingestd run config/serial-crystallography.yaml
#   ingestd watch --topic result/spots/
#   ingestd simulate --pattern crystal --shape 1062x1028 --count 40 --rate 20

input:
  endpoints: tcp://127.0.0.1:31001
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
  files: {folder: data, name: "crystal_{series:04}", frames: spots.hit}  # with the peaks, and a .geom file
