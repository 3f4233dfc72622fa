"""Wire formats: messages into frame tables and series events. No I/O."""
