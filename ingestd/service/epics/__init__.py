"""`epics`: the daemon's state, results and writer as PV Access PVs."""
