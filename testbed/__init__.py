"""What the tests and the benchmarks both use to drive ingestd. It is not installed."""
