# 4D-STEM: virtual detectors and the phase, over a scan of 96 x 96 frames.
# docs/tutorials/4d-stem.md runs it against the simulator.

input:
  endpoints: tcp://127.0.0.1:31001  # the detector's stream
scan: {shape: [64, 64], step: 0.2 nm}  # rows, columns
analyses:
  virtual:
    type: regions
    regions:  # in pixels, as [row, column]
      bright_field: {annulus: {center: [48, 48], outer: 16}}
      dark_field: {annulus: {center: [48, 48], inner: 20, outer: 46}}
  phase: {type: dpc, center: [48, 48]}  # the beam's deflection, and its integral
  pattern: {type: accumulate}  # the mean diffraction pattern
output:
  publish: tcp://127.0.0.1:5560
  files: {folder: data}
control: 127.0.0.1:8561
http: 127.0.0.1:8560
