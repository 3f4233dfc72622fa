"""The testbed's step scan."""

from testbed.step_scan import StepScan as StepScan
