"""`epics`: the daemon's state, results and writer as PV Access PVs."""

import os

# EPICS reads this when p4p is imported. Where it may, it would otherwise give its threads real-time priority,
# and a busy client could then keep the receiving threads off their cores.
os.environ.setdefault("EPICS_ALLOW_POSIX_THREAD_PRIORITY_SCHEDULING", "NO")
