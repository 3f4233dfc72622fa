"""Files and arrays through the Processor, without a daemon: `ingestd.process` and `ingestd process`."""
