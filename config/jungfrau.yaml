# A JUNGFRAU 1M behind slsReceiver: its two modules become one frame, and the hits are kept as photons.
#
# First the geometry and the gains, which for a real detector come from pyFAI-calib2 and from PSI:
#   ingestd simulate --pattern jungfrau --modules 2x1 --write-calibration config/calibration/jungfrau
# Then the darks, in the three gain modes. Look at the picture that is written beside the pedestals.
#   ingestd simulate tcp://127.0.0.1:30001 --format sls --pattern jungfrau --modules 2x1 --dark --count 100 &
#   ingestd pedestal config/jungfrau.yaml --output config/calibration/jungfrau/pedestal.h5
# Then the experiment. Its hits end up in config/data, for CrystFEL or DIALS.
#   ingestd run config/jungfrau.yaml
#   ingestd watch
#   ingestd simulate tcp://127.0.0.1:30001 --format sls --pattern jungfrau --modules 2x1 --count 40 --rate 20

input:
  endpoints: [tcp://127.0.0.1:30001, tcp://127.0.0.1:30002]  # one for each port
  socket: sub
  format: sls
detector:
  modules: auto  # from the headers; or [{origin: [0, 0]}, {origin: [550, 0], rotate: 180}]
  double_pixels: mask  # left whole, they look like spots
corrections:
  jungfrau:
    pedestal: calibration/jungfrau/pedestal.h5
    gain: calibration/jungfrau/gain.npy  # or a map from port to file
    photon_energy: 12.398 keV
    track: 1000  # follow the pedestals' drift
analyses:
  totals: {type: stats}
  spots: {type: peaks, poni: calibration/jungfrau/geometry.poni}
output:
  publish: tcp://127.0.0.1:5560
  files: {folder: data, frames: spots.hit, pixels: photons, sensor_material: Si, sensor_thickness: 0.00032}
