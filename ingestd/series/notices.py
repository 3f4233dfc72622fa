"""The warnings that a series gets for how its messages came. See docs/explanation/series.md."""

from ingestd.series.series import Series

_CHANNELS_NAMED = 8


def warn_of_neighbours(series: Series) -> None:
    series.warn(
        "neighbours",
        "Series without distinct numbers followed each other closely on several connections, so this one "
        "may hold a neighbour's frames. Use one connection, or Stream V2.",
    )


def warn_of_missed_start(series: Series) -> None:
    series.warn(
        "no start",
        "It was joined without its start message, and so without any mask and limits that the detector "
        "announced. Have the daemon connected before the detector is armed.",
    )


def require_mask(series: Series) -> None:
    """The series runs with settings that apply the detector's mask, so an unreadable one matters."""
    if series.start and (cause := series.start.mask_fault):
        series.lacks_its_mask = True
        series.warn(
            "mask",
            f"It runs without the detector's mask, which is unreadable: {cause}. "
            "Give one in corrections.mask, and set corrections.stream_mask to false.",
        )


def warn_of_damage(series: Series, channel: str) -> None:
    """One sentence for a series, since a fault of the network may touch dozens of modules."""
    if series.has_damage_warning:
        return
    series.has_damage_warning = True
    series.warn(
        "damaged",
        f"The sender marked frames of channel {channel} as incomplete: the ledger's `damaged` lists them, "
        "and any of other channels. Their lost packets are invalid pixels with rx_padding 1, and an earlier "
        "frame's pixels with rx_padding 0. Check the network between the detector and its receiver.",
    )


def warn_of_ledgers(series: Series) -> None:
    """For a series that has just closed: the causes and remedies that its ledger does not give."""
    ledgers = series.ledgers
    if ledgers and (silent := series.silent_channels):
        series.warn(
            "silent",
            f"No frame came for channel {_listed(silent)}, though others sent frames. "
            "Check that its sender runs and streams, and that input.endpoints names it rightly.",
        )
    last = max((span[1] for ledger in ledgers.values() if (span := ledger.span)), default=-1)
    if series.expected is not None and last >= series.expected:
        series.warn(
            "count",
            f"The start message announces {series.expected} frames, numbered from 0, but frame {last} came, "
            "and losses among the further ones go unnoticed. Have the sender announce the true number.",
        )
    if every := next((ledger.due.every for ledger in ledgers.values() if ledger.has_undue_frames), None):
        series.warn(
            "every",
            f"input.every is {every}, but other frames came too, and losses among those go unnoticed. "
            "Set it to what the sender does.",
        )
    if series.reason == "shutdown" and not series.key.family.has_end:
        series.warn(
            "stop",
            "The daemon stopped before input.idle_timeout had closed the series. Its format has no end "
            "message, so the ledger knows nothing of later frames. Check that the sender had finished.",
        )
    if series.key.family.ends_each_connection:
        _compare_ports(series)


def _compare_ports(series: Series) -> None:
    match series.metadata.get("detshape"):
        case [int(across), int(down)] if (own := across * down) > 0:
            configured, heard = len(series.by_port.due_channels), len(series.by_port.ledgers)
            if 0 < configured < own:
                series.warn(
                    "ports",
                    f"The detector has {own} ports, and input.endpoints names {configured}, so the results "
                    "and the ledger cover only a part of it. List them all, unless another daemon has them.",
                )
            elif heard > own:
                series.warn(
                    "detectors",
                    f"Frames came on {heard} ports, and their detector has {own}, so the "
                    "endpoints seem to be two detectors. Run two daemons, one for each detector.",
                )


def _listed(channels: list[str]) -> str:
    more = len(channels) - _CHANNELS_NAMED
    return ", ".join(channels[:_CHANNELS_NAMED]) + (f" and {more} more" if more > 0 else "")
