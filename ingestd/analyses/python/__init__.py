"""`python`: a user's function on NumPy batches, in a process of its own."""
