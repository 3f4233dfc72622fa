"""All that a package needs to add an analysis type. Other modules of ingestd may change without notice."""

from ingestd.analyses.base import Analysis, Output, Plan, Summary
from ingestd.calibration.corrections import check_shape
from ingestd.calibration.images import read_image
from ingestd.config.fields import AnalysisSettings, FilePath, PerChannelFile, Section, file_for
from ingestd.device.loader import prepare_opencl_environment
from ingestd.errors import ConfigError, UserError
from ingestd.results.encoding import Array

# A plug-in is loaded with the configuration, before anything else has imported PyOpenCL.
prepare_opencl_environment()

from ingestd.device.feed import Batch, BatchKernel, Feed  # noqa: E402

__all__ = [
    "Analysis",
    "AnalysisSettings",
    "Array",
    "Batch",
    "BatchKernel",
    "ConfigError",
    "Feed",
    "FilePath",
    "Output",
    "PerChannelFile",
    "Plan",
    "Section",
    "Summary",
    "UserError",
    "check_shape",
    "file_for",
    "read_image",
]
