"""How often files are brought up to date for their readers."""


def update_period_s(connections: int) -> float:
    """For data files, and again for masters. A killed daemon loses the frames of up to two such periods.

    Several connections have many lanes, whose updates take the GIL from the engine.
    """
    return 0.2 if connections == 1 else 0.35
