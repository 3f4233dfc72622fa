"""Plain Python parsers of every image format, which the compiled one is held to."""
