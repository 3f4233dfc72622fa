# One JUNGFRAU module behind slsReceiver: raw three-gain words become photons, and spots are found in them.
#
#   ingestd simulate --pattern jungfrau --write-calibration config/calibration/jungfrau
#   ingestd run config/jungfrau.yaml
#   ingestd watch
#   ingestd simulate tcp://127.0.0.1:30001 --format sls --pattern jungfrau --count 40 --rate 20

input:
  endpoints: tcp://127.0.0.1:30001  # list one for each port; each is a channel
  socket: sub
  format: sls
corrections:
  jungfrau:  # with several ports, each file becomes a map from channel to file
    pedestal: calibration/jungfrau/pedestal.npy
    gain: calibration/jungfrau/gain.npy
    photon_energy: 12.398 keV  # left out, pixels are in keV
analyses:
  totals: {type: stats}
  spots: {type: peaks, poni: calibration/jungfrau/geometry.poni}
output:
  publish: tcp://127.0.0.1:5560
