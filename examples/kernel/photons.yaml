# A kernel of your own. docs/how-to/own-analysis.md explains it.
input:
  endpoints: tcp://127.0.0.1:31001
analyses:
  photons:
    type: kernel
    file: photons.cl
    outputs:
      lit: {unit: pixels}
      histogram: {shape: [8], unit: pixels}
    parameters:
      threshold: 3
      bin_width: 2
      bins: 8
output:
  publish: tcp://127.0.0.1:5560
