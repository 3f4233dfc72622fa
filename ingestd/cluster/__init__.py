"""One daemon on several devices and hosts. docs/how-to/cluster.md has the design."""
