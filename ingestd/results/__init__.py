"""The result format, and the classes with which a program reads it."""
