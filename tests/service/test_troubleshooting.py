"""The messages that docs/how-to/troubleshooting.md quotes are ones that the code has."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_every_quoted_message_is_in_the_source():
    texts = "\n".join(
        node.value
        for file in (ROOT / "ingestd").rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    )
    messages = re.findall(r"(?m)^\| `([^`]+)`", (ROOT / "docs/how-to/troubleshooting.md").read_text())
    pieces = [piece.strip() for message in messages for piece in message.split("…")]
    assert len(messages) > 20
    assert [piece for piece in pieces if piece not in texts] == []
