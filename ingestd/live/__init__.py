"""The loop that joins the sockets, the Processor and the outputs."""
