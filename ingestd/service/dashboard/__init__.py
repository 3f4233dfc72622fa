"""The page at `/`: its files, and the data that it asks for."""
