"""Frames that come from files or from memory, behind the one interface `FrameSource`."""
