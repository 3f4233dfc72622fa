"""Text comes back as it was typed, however it was saved."""

import gzip

import numpy as np
import pytest

from ingestd.config.text import MAX_TEXT_BYTES, read_text
from ingestd.errors import ConfigError

ENCODINGS = ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "file").write_bytes(content)
        return read_text(tmp_path / "file")

    return read


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize(
    "text",
    [
        "",
        "a: 1",
        "# Å\n\n",
        "unit: Å\n",
        "a: 1\n# 75 µm\n\n",
        "corrections:\n  mask: /data/Müller/maskÅ.npy\n  dark: dark_75µm.npy\n",
        "# encoding: cp1252\nwavelength: 1 Å\n",
    ],
)
def test_short_files_with_few_special_characters(read, text, encoding):
    assert read(text.encode(encoding)) == text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("character", "Åµ")
def test_one_special_character_anywhere(read, character, encoding):
    plain = "input: {endpoints: 'tcp://127.0.0.1:9'}\nanalyses: {iq: {poni: geometry.poni}}\n"
    for at in range(len(plain) + 1):
        text = plain[:at] + character + plain[at:]
        assert read(text.encode(encoding)) == text


def test_utf8_in_any_script(read):
    text = "# 検出器, маска, 2θ in Å⁻¹\na: 1\n"
    assert read(text.encode()) == text


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(np.arange(1000, dtype=np.uint16).tobytes(), id="pixels"),
        pytest.param(np.random.default_rng(0).bytes(2000), id="noise"),
        pytest.param(gzip.compress(b"a: 12\n", mtime=0), id="compressed"),
        pytest.param("# 検出器、\na: 1\n".encode("shift_jis"), id="another code page"),
        pytest.param(b"#" * (MAX_TEXT_BYTES + 1), id="too long"),
    ],
)
def test_anything_else_is_refused_with_a_remedy(read, content):
    with pytest.raises(ConfigError, match=r"not a text file of up to 4 MiB .* save it as UTF-8"):
        read(content)
