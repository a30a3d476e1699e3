import pytest

from lobule.io.output_directory import stage_output


def test_stage_output_removes_files_after_failure(tmp_path):
    with pytest.raises(OSError, match="full"), stage_output(tmp_path / "case", last="b") as stage:
        (stage / "a").write_text("new")
        raise OSError("full")
    assert list(tmp_path.iterdir()) == []


def test_stage_output_keeps_user_files_and_deletes_outdated_ones(tmp_path):
    for name in ("notes", "stale", "a"):
        (tmp_path / name).write_text("old")
    with stage_output(tmp_path, last="a", outdated=["stale", "a"]) as stage:
        (stage / "a").write_text("new")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"notes": "old", "a": "new"}
