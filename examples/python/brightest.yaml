# A Python function of your own. docs/how-to/own-analysis.md explains it.
input:
  endpoints: tcp://127.0.0.1:31001
analyses:
  brightest:
    type: python
    function: brightest.py:analyse
    bin: 4
output:
  publish: tcp://127.0.0.1:5560
