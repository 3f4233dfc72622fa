"""`ingestd demo`: a daemon and a simulated detector as processes, watched and checked."""
