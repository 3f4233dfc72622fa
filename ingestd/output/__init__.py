"""Results and forwarded messages on their way to readers."""
