"""Coverage-guided fuzzers. Each module has `seeds()` and `check(data)`; `python -m fuzz` runs one."""
