import subprocess

import pytest

from rkmix.workflows.nightly.place import suite_place


@pytest.mark.parametrize(
    "origin",
    [
        "https://ci:secret@example.com/team/camera.git",
        "git@example.com:camera.git",
        "/srv/git/camera/",
    ],
)
def test_a_clone_is_known_by_its_repository_in_a_folder_of_any_name(tmp_path, origin):
    clone = tmp_path / "workspace@2"
    subprocess.run(["git", "init", "-q", clone], check=True)
    for remote in (("fork", "/srv/git/mine"), ("origin", origin)):
        subprocess.run(["git", "-C", clone, "remote", "add", *remote], check=True)
    assert suite_place(clone / "ci/suite.toml", tmp_path / "h") == "camera/ci/suite.toml"


@pytest.mark.parametrize(
    ("suite", "history", "place"),
    [
        ("camera/suite.toml", "shared/h", "camera/suite.toml"),
        ("moved/far/camera/suite.toml", "shared/h", "camera/suite.toml"),
        ("camera/suite.toml", "camera/out/h", "suite.toml"),
        ("renamed/suite.toml", "renamed/reports/nightly/h", "suite.toml"),
        ("doorbell/suite.toml", "camera/out/h", "doorbell/suite.toml"),
    ],
)
def test_a_project_without_git_may_move_with_its_history_or_alone(tmp_path, suite, history, place):
    assert suite_place(tmp_path / suite, tmp_path / history) == place
