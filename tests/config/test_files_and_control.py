import pytest

from ingestd.config.name_template import fill_template

INPUT = "input: {endpoints: tcp://127.0.0.1:31001}\n"


def test_files_are_an_output_and_start_at_the_configurations_folder(load, tmp_path):
    config = load(
        INPUT + "output: {files: {folder: 2026, frames: All, rotation_axis: [0, 2, 0]}}\ncontrol: 8561"
    )
    files = config.output.files
    assert (files.folder, files.frames, files.rotation_axis) == (tmp_path / "2026", "all", (0, 1, 0))
    assert str(config.control.address) == "127.0.0.1:8561"


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("name: ../x", "no name below the folder"),
        ("name: '{run}'", "there is no field {run}"),
        ("name: '{series:9999}'", "write it as in {series:04}"),
        ("name: '{series'", "do not pair up"),
        ("frames: hits", "a flag such as spots.hit"),
        ("frames: false", "a flag such as spots.hit"),
        ("frames: spots.hit", "there is no analysis 'spots'"),
        ("frames: stats.sums", "did you mean 'sum'"),
        ("frames_per_file: 0", "greater than or equal to 1"),
        ("sensor_thickness: 450", "less than 0.1"),
    ],
)
def test_mistakes_in_files(refusal, keys, cause):
    message = refusal(INPUT + f"output:\n  files:\n    folder: x\n    {keys}")
    assert message.startswith(f"ingestd.yaml:5: output.files.{keys.partition(':')[0]}: ") and cause in message


def test_a_name_that_starts_with_a_field_needs_quotes(refusal):
    assert "needs quotes" in refusal(
        INPUT + "output:\n  files:\n    folder: x\n    name: {sample}/run_{series:04}"
    )


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("control: 0.0.0.0:8561", "token_file"),
        ("control: {address: beamline:8561}", "token_file"),
        ("control: {address: 8561, token_file: absent}", "does not exist"),
        ("control: 8560\nhttp: 8560", "is already in http"),
    ],
)
def test_mistakes_in_control(refusal, keys, cause):
    assert cause in refusal(INPUT + f"output: {{files: {{folder: x}}}}\n{keys}")


@pytest.mark.parametrize(
    ("template", "steps"),
    [
        ("{sample}/run_{series:04}", ["lyso_zyme", "run_0007"]),
        ("{metadata.user.kelvin:.1f}K_{metadata.user.absent}_{metadata.user}", ["99.5K_unknown_unknown"]),
        ("{metadata.up}{metadata.up}/{metadata.up:04}", ["_._.", "_."]),
        ("{{x}}", ["{x}"]),
    ],
)
def test_names_are_filled_in(template, steps):
    metadata = {"user": {"kelvin": 99.51}, "up": ".."}
    assert fill_template(template, {"sample": "lyso/zyme", "series": 7}, metadata) == steps
