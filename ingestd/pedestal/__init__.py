"""JUNGFRAU pedestals from dark runs. All of it runs on the host."""
