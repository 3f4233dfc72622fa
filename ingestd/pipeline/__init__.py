"""The Processor: frames in, results out, with no sockets."""
