"""`ingestd unit`, `init` and `schema`, and the keys of a service."""

import json
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from ingestd.analyses.registry import SETTINGS_BY_TYPE
from ingestd.config.load import json_schema, load_config
from ingestd.errors import ConfigError
from tests.commands import Command, refusal

LEAST = "input: {endpoints: tcp://127.0.0.1:31001}\noutput: {publish: tcp://127.0.0.1:5560}\n"


def output_of(*arguments):
    with Command(*arguments) as command:
        return command.finish()[0]


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd-analyze is not installed")
def test_the_units_of_an_awkwardly_placed_environment_are_clean(tmp_path):
    place = tmp_path / "100% beam time"
    venv.create(place, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": place}))
    (packages / "outer.pth").write_text(f"import site; site.addsitedir({site.getsitepackages()[0]!r})\n")
    subprocess.run([place / "bin/python", "-m", "ingestd", "unit", "--root", tmp_path], check=True)

    units = tmp_path / "etc/systemd/system"
    assert "100%% beam time/bin/python" in (units / "ingestd@.service").read_text()
    command = ["systemd-analyze", "verify", units / "ingestd@eiger.service", units / "ingestd-gpu.service"]
    verdict = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (verdict.returncode, verdict.stdout + verdict.stderr) == (0, "")


def test_unit_prints_or_says_where_it_cannot_write(tmp_path):
    assert f"\nExecStart={sys.executable} -m ingestd run /etc/ingestd/%i.yaml\n" in output_of("unit")
    (tmp_path / "etc").touch()
    with Command("unit", "--root", tmp_path) as command:
        assert f"cannot write {tmp_path}/etc/" in command.finish(1)[1]


def test_init_writes_a_valid_file_whose_suggestions_are_valid_too(tmp_path):
    file = tmp_path / "new" / "eiger.yaml"
    output_of("init", file)
    text = file.read_text()
    assert list(load_config(file, SETTINGS_BY_TYPE).analyses) == ["totals"]
    assert "exists already" in refusal("init", file)
    assert output_of("init", "-") == file.read_text() == text

    for name in ("mask.npy", "dark.edf", "flat.tif", "geometry.poni"):
        (file.parent / name).touch()
    file.write_text(re.sub(r"(?m)^  # ( *[a-z_]+:)", r"  \1", text))
    config = load_config(file, SETTINGS_BY_TYPE)
    assert list(config.analyses) == ["totals", "preview", "average", "iq", "virtual"]
    assert config.corrections.flat and config.output.forward


def test_schema_prints_the_schema():
    assert json.loads(output_of("schema")) == json_schema(SETTINGS_BY_TYPE)


@pytest.fixture
def load_http(tmp_path):
    def load(typed):
        (tmp_path / "http.yaml").write_text(f"{LEAST}http: {typed}\n")
        return load_config(tmp_path / "http.yaml", SETTINGS_BY_TYPE).http.address

    return load


@pytest.mark.parametrize(
    ("typed", "host"),
    [
        ("8560", "127.0.0.1"),
        (":8560", "127.0.0.1"),
        ("localhost:8560", "127.0.0.1"),
        ("HTTP://0.0.0.0:8560/", "0.0.0.0"),
        ("'*:8560'", "0.0.0.0"),
        ("'[::1]:8560'", "::1"),
    ],
)
def test_http_as_people_type_it(load_http, typed, host):
    address = load_http(typed)
    assert (address.host, address.port) == (host, 8560)


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("localhost", "is not HOST:PORT"),
        ("true", "is not HOST:PORT"),
        ("70000", "from 1 to 65535"),
        ("https://localhost:8560", "plain HTTP"),
        ("5560", "already in output.publish"),
    ],
)
def test_http_mistakes(load_http, typed, cause):
    with pytest.raises(ConfigError, match=f"http.yaml:3: http: .*{cause}"):
        load_http(typed)
