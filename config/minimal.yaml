# A small daemon. It saves each series, and publishes each frame's sum, maximum and number of valid pixels.
#
#   ingestd run config/minimal.yaml
#   ingestd watch
#   ingestd simulate --shape 512x512 --count 40 --rate 20

input:
  endpoints: tcp://127.0.0.1:31001  # the detector's stream; its format is recognised
output:
  publish: tcp://127.0.0.1:5560
  files: {folder: data}  # beside this file
