import json
import re
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from safetensors import safe_open

import entrenar_jax as ej
from entrenar_jax.cli.main import main
from entrenar_jax.data.adult import load_adult
from entrenar_jax.experiment import config, run
from entrenar_jax.experiment.examples import encode
from entrenar_jax.experiment.schema.data import Data

SHORT = ("--set", "training={steps: 3, batch_size: 64}", "--set", "privacy.noise_multiplier=2")
SEED = "3141592653"


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def train(pytestconfig, tmp_path, monkeypatch, capsys):
    """Trains the shipped Adult config from an empty folder, as an installed package does."""
    monkeypatch.setattr(config, "_SHIPPED", pytestconfig.rootpath / "configs")
    monkeypatch.chdir(tmp_path)

    def train(*options, path="configs/adult.yaml"):
        monkeypatch.setattr(sys, "argv", ["entrenar-jax", "train", path, *options])
        with pytest.raises(SystemExit) as stop:
            main()
        return Outcome(stop.value.code, *capsys.readouterr())

    return train


def read_summary(folder):
    return json.loads(Path(folder, "summary.json").read_text(), parse_constant=pytest.fail)


def read_weights(folder):
    with safe_open(Path(folder, "model.safetensors"), "numpy") as file:
        names = file.keys()
        about = json.loads(file.metadata()["entrenar_jax"])
        return {name: file.get_tensor(name) for name in names}, about


def caveats(summary):
    return {caveat["code"] for caveat in summary["privacy"]["caveats"]}


def accuracy_from_the_export_alone(folder):
    weights, about = read_weights(folder)
    columns = {column.pop("name"): column for column in about["columns"]}
    test = encode(load_adult()[1], Data(name="adult", label=about["label"], columns=columns))
    hidden = np.tanh(test.features @ weights["hidden_0.kernel"] + weights["hidden_0.bias"])
    logits = hidden @ weights["output.kernel"] + weights["output.bias"]
    return np.mean(logits.argmax(axis=1) == test.label)


def test_adult_reaches_85_percent_within_its_budget(train):
    outcome = train("--seed", "0", "--out", "run")
    assert outcome.status == 0
    summary = read_summary("run")
    accuracy = summary["metrics"]["accuracy"]
    assert accuracy >= 0.85
    assert summary["metrics"]["auc"] >= 0.9
    assert accuracy_from_the_export_alone("run") == pytest.approx(accuracy, abs=2e-4)

    settings = {key: summary[key] for key in ("sample_rate", "noise_multiplier", "steps", "delta")}
    assert (summary["steps"], summary["delta"], summary["devices"]) == (600, 1e-5, 1)
    assert summary["sample_rate"] == 1024 / 32561
    assert 0.98 < ej.epsilon(**settings) <= summary["epsilon"] <= 1
    assert read_weights("run")[1]["privacy"] == summary["privacy"]

    assert f"Test accuracy: {accuracy:.2%}" in outcome.out
    shown = float(re.search(r"ε = (\S+), δ = 1e-05", outcome.out)[1])
    assert summary["epsilon"] <= shown <= 1
    assert "does not cover evaluation data" in outcome.out


def test_a_seeded_run_repeats_is_marked_and_keeps_its_seed_secret(train):
    outcome = train(*SHORT, "--seed", SEED, "--out", "a")
    train(*SHORT, "--seed", SEED, "--out", "b")
    train(*SHORT, "--seed", "1", "--out", "c")
    a, b, c = ({path.name: path.read_bytes() for path in Path(name).iterdir()} for name in "abc")
    assert set(a) == {"summary.json", "model.safetensors"}
    assert a == b
    assert a["model.safetensors"] != c["model.safetensors"]
    assert "not secure" in outcome.err
    assert "weak_key" in caveats(read_summary("a"))
    assert SEED not in outcome.out + outcome.err
    assert not any(SEED.encode() in content for content in a.values())


def test_unseeded_runs_are_secure_and_differ_and_get_their_own_folders(train):
    outcome = train(*SHORT)
    train(*SHORT)
    first, second = Path("runs").iterdir()
    assert "Using the copy that ships" in outcome.err
    assert caveats(read_summary(first)) == {"evaluation_not_covered"}
    assert (read_weights(first)[0]["output.bias"] != read_weights(second)[0]["output.bias"]).all()


def test_ordinary_training_learns_and_claims_no_privacy(train):
    outcome = train("--set", "privacy=null", "--set", "training.steps=40", "--seed", "0", "--out=a")
    summary = read_summary("a")
    assert summary["metrics"]["accuracy"] > 0.8
    assert summary["epsilon"] is summary["noise_multiplier"] is summary["sample_rate"] is None
    assert "no guarantee" in outcome.out


def test_a_budget_that_is_not_strict_is_exceeded_with_a_warning(train):
    loose = ("--set", "privacy.strict_budget=false", "--set", "privacy.noise_multiplier=0")
    outcome = train(*SHORT, *loose, "--out", "a")
    assert outcome.status == 0
    assert "Warning: " in outcome.err
    assert "ε = inf" in outcome.out
    assert (read_summary("a")["epsilon"], read_summary("a")["steps"]) == (None, 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--set", "privacy.noise_multiplier=2"], r"allows \d+ steps, and the config asks for 600"),
        (["--set", "privacy="], "privacy has no value"),
        (["--seed", "-1"], "--seed must be from 0 to 4294967295"),
        (["--seed", str(2**32)], "--seed must be from 0 to 4294967295"),
        (["--out", "done"], "done already holds a run"),
        (["--out", "done/summary.json/run"], "Cannot write to"),
    ],
)
def test_a_run_that_cannot_finish_is_refused_before_training(train, monkeypatch, options, message):
    monkeypatch.setattr(run, "fit", lambda *_, **__: pytest.fail("Training began"))
    Path("done").mkdir()
    Path("done/summary.json").touch()
    outcome = train(*options)
    assert outcome.status == 1
    assert re.search(f"^Error: .*{message}", outcome.err, re.MULTILINE)
    assert list(Path().glob("*/*")) == [Path("done/summary.json")]


def test_a_missing_config_is_named(train):
    outcome = train(path="configs/other.yaml")
    assert outcome.status == 1
    assert outcome.err == f"Error: {Path('configs/other.yaml')}: No such file or directory\n"
