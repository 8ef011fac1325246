import json

import pytest
import typer
from typer.testing import CliRunner

import entrenar_jax as ej
from entrenar_jax.cli.accounting import calibrate, epsilon

app = typer.Typer()
app.command()(epsilon)
app.command()(calibrate)


def run(command):
    result = CliRunner().invoke(app, command.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def figures(command):
    return json.loads(run(f"{command} --json"), parse_constant=pytest.fail)


def printed(text, label):
    return next(float(line[len(label) :]) for line in text.splitlines() if line.startswith(label))


def test_epsilon_takes_sizes_and_epochs_and_reports_what_training_would():
    command = "epsilon --dataset-size 60000 --batch-size 256 --epochs 60 --noise-multiplier 1.1"
    spent = ej.DpSgdConfig(sample_rate=256 / 60000).epsilon_spent(14063)
    assert figures(command)["epsilon"] == spent == pytest.approx(2.3817, rel=1e-3)
    text = run(command)
    assert spent <= printed(text, "epsilon") <= spent + 1e-4
    assert printed(text, "steps") == 14063
    assert printed(text, "sample rate") == pytest.approx(256 / 60000)
    assert "Poisson" in text


@pytest.mark.parametrize(("epochs", "steps"), [(0.07, 7), (1.1, 110), (0.001, 1)])
def test_fractional_epochs_are_rounded_up_exactly(epochs, steps):
    command = f"epsilon --sample-rate 0.01 --epochs {epochs} --noise-multiplier 1"
    assert figures(command)["steps"] == steps


def test_rdp_is_there_on_request():
    command = "epsilon --sample-rate 0.04 --steps 2250 --noise-multiplier 1.5 --accountant rdp"
    assert figures(command)["epsilon"] == pytest.approx(7.3293, abs=1e-4)


def test_the_printed_noise_is_trainings_own_and_meets_the_target():
    text = run("calibrate --num-examples 25000 --batch-size 1000 --epochs 80 --epsilon 8")
    config = ej.DpSgdConfig.calibrate(ej.PrivacyBudget(8, 1e-5), sample_rate=0.04, steps=2000)
    assert printed(text, "noise multiplier") == config.noise_multiplier
    assert config.epsilon_spent(2000) <= printed(text, "epsilon") <= 8


def test_zero_noise_is_infinite_and_null_in_json():
    command = "epsilon --sample-rate 0.1 --steps 1 --noise-multiplier 0"
    assert printed(run(command), "epsilon") == float("inf")
    assert figures(command)["epsilon"] is None


@pytest.mark.parametrize("command", ["epsilon --noise-multiplier 4", "calibrate --epsilon 0.1"])
def test_a_run_that_training_refuses_gets_the_ideal_figure_and_a_warning(command):
    with pytest.warns(ej.PrivacyWarning, match="Training would refuse"):
        result = figures(f"{command} --sample-rate 0.00033 --steps 10000 --delta 1.1e-18")
    settings = {key: result[key] for key in ("sample_rate", "noise_multiplier", "steps", "delta")}
    assert result["epsilon"] == ej.epsilon(**settings) <= 0.1
    assert "cannot be accounted for" in result["training_refusal"]


def test_a_delta_above_one_over_n_warns():
    with pytest.warns(ej.PrivacyWarning, match="exceeds 1/N"):
        run("epsilon --num-examples 1000000 --sample-rate 0.01 --steps 1 --noise-multiplier 1")


@pytest.mark.parametrize("command", ["epsilon --noise-multiplier 1", "calibrate --epsilon 1"])
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--batch-size 10 --steps 1", "--num-examples and --batch-size"),
        ("--num-examples 5 --batch-size 10 --steps 1", "--batch-size must"),
        ("--num-examples 0 --batch-size 0 --steps 1", "--num-examples must"),
        ("--sample-rate 0.1 --batch-size 10 --steps 1", "not both"),
        ("--sample-rate nan --steps 1", "sample_rate must"),
        ("--sample-rate 0.1", "exactly one of"),
        ("--sample-rate 0.1 --steps 1 --epochs 1", "exactly one of"),
        ("--sample-rate 0.1 --epochs inf", "--epochs must"),
        ("--sample-rate 0.1 --steps -1", "steps must"),
        ("--sample-rate 0.1 --steps 1 --delta 1e5", "Did you mean 1e-05"),
        ("--sample-rate 0.1 --steps 1 --accountant prv", "accountant must"),
    ],
)
def test_bad_flags_are_refused_with_the_rule(command, flags, message):
    with pytest.raises(ej.EntrenarError, match=message):
        run(f"{command} {flags}")
