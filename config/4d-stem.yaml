# 4D-STEM: virtual detectors and the beam's centre of mass over a 64 x 64 scan of 96 x 96 frames.
# The series' summary holds the maps.
#
#   ingestd run config/4d-stem.yaml
#   ingestd watch --topic summary/
#   ingestd simulate --pattern stem --count 4096

input:
  endpoints: tcp://127.0.0.1:31001
scan: {shape: [64, 64], step: 0.2 nm}  # rows, columns; `ingestd prepare --scan` changes it for a series
analyses:
  virtual:
    type: regions
    center_of_mass: true
    regions:  # in pixels, as (row, column)
      bright_field: {annulus: {center: [48, 48], outer: 16}}
      dark_field: {annulus: {center: [48, 48], inner: 20, outer: 46}}
  phase: {type: dpc, center: [48, 48]}  # the beam's deflection, and its integral
  pattern: {type: accumulate}  # the mean diffraction pattern
output:
  publish: tcp://127.0.0.1:5560
