"""One daemon on several devices and hosts. docs/cluster.md has the design."""
