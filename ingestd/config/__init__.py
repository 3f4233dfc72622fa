"""The YAML configuration and the files that it names."""
