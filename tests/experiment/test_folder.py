from pathlib import Path

import pytest

from entrenar_jax.errors import EntrenarError
from entrenar_jax.experiment.folder import claim_folder


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_runs_started_together_get_folders_of_their_own():
    with claim_folder(None, "adult") as first, claim_folder(None, "adult") as second:
        assert first != second
        assert first.parent == second.parent == Path("runs")


@pytest.mark.parametrize("name", ["summary.json", "model.safetensors"])
def test_a_folder_that_holds_a_run_is_refused_and_left_as_it_was(name):
    Path(name).write_text("mine")
    with pytest.raises(EntrenarError, match="already holds a run"), claim_folder(Path(), "c"):
        pass
    assert {path.name: path.read_text() for path in Path().iterdir()} == {name: "mine"}


def test_two_runs_cannot_share_a_folder():
    with claim_folder(Path("a/b"), "c"):
        for _ in range(2):
            with pytest.raises(EntrenarError, match="Another run"), claim_folder(Path("a/b"), "c"):
                pass


@pytest.mark.parametrize("out", ["file", "file/run"])
def test_an_unusable_folder_is_refused_at_once(out):
    Path("file").touch()
    with pytest.raises(EntrenarError, match="Cannot write to file"), claim_folder(Path(out), "c"):
        pass


def test_an_interrupted_run_removes_only_a_folder_that_it_made():
    Path("mine").mkdir()
    for out in ("mine", "new"):
        with pytest.raises(KeyboardInterrupt), claim_folder(Path(out), "c"):
            raise KeyboardInterrupt
    assert list(Path().rglob("*")) == [Path("mine")]
