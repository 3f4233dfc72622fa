"""`output.files`: which frames are kept, the threads that write them, and the account of what is safe."""
