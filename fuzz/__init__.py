"""Coverage-guided fuzzers. A Python one has `seeds()` and `check(data)`; `python -m fuzz` runs any."""
