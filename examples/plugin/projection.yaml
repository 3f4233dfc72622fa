# Needs the package in this folder: pip install examples/plugin
input:
  endpoints: tcp://127.0.0.1:31001
analyses:
  spectrum: {type: projection, onto: columns}
output:
  publish: tcp://127.0.0.1:5560
