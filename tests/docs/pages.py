"""The pages of the manual, and the blocks of code in them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
TUTORIALS = ROOT / "docs/tutorials"
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def steps(tutorial):
    """The language and the text of each block that a reader is to run or save, in order.

    `console` blocks are left out. They hold what a test cannot run, such as another program's commands.
    """
    blocks = FENCED.findall((TUTORIALS / f"{tutorial}.md").read_text())
    assert {language for language, _ in blocks} <= {"sh", "yaml", "python", "console"}
    return [(language, text) for language, text in blocks if language != "console"]


def documented_metrics():
    return set(re.findall(r"`(ingestd_\w+)", (ROOT / "docs/reference/monitoring.md").read_text()))
