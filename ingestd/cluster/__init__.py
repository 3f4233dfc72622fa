"""One daemon on several devices and hosts. docs/explanation/architecture.md has the design."""
