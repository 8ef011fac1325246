import pytest

import entrenar_jax as ej
from entrenar_jax.experiment.plan import make_plan

# At a sample rate of 1 and a noise multiplier of 10, 100 steps cost 4.3772 in closed form.
FULL_BATCH = ("training.batch_size=100", "privacy.noise_multiplier=10", "privacy.epsilon=4.39")


@pytest.mark.parametrize(("epochs", "steps"), [(2, 200), (1.1, 110), (0.001, 1)])
def test_epochs_are_rounded_up_to_whole_steps(adult_config, epochs, steps):
    config = adult_config("privacy=null", f"training={{epochs: {epochs}, batch_size: 10}}")
    assert make_plan(config, 1000, 0).steps == steps


def test_a_strict_plan_is_refused_from_the_first_step_past_the_budget(adult_config):
    assert make_plan(adult_config(*FULL_BATCH, "training.steps=100"), 100, 0).steps == 100
    with pytest.raises(ej.EntrenarError, match="allows 100 steps, and the config asks for 101"):
        make_plan(adult_config(*FULL_BATCH, "training.steps=101"), 100, 0)


def test_a_plan_that_is_not_strict_may_pass_the_budget(adult_config):
    config = adult_config(*FULL_BATCH, "training.steps=101", "privacy.strict_budget=false")
    assert make_plan(config, 100, 0).steps == 101


@pytest.mark.parametrize("noise_multiplier", ["null", "10"])
def test_every_privacy_key_reaches_the_mechanism(adult_config, noise_multiplier):
    config = adult_config(
        "training={steps: 100, batch_size: 100}",
        "privacy={epsilon: 4.7285, delta: 1e-5, max_grad_norm: 0.3, strict_budget: false}",
        "privacy.accountant=rdp",
        f"privacy.noise_multiplier={noise_multiplier}",
    )
    privacy = make_plan(config, 100, 0).privacy
    assert privacy.noise_multiplier == pytest.approx(10, rel=0.01)
    assert privacy.budget == ej.PrivacyBudget(4.7285, 1e-5)
    assert (privacy.max_grad_norm, privacy.sample_rate) == (0.3, 1)
    assert (privacy.strict_budget, privacy.accountant) == (False, "rdp")


def test_a_batch_larger_than_the_data_is_refused(adult_config):
    with pytest.raises(ej.EntrenarError, match="at most the 1000 training examples, got 1024"):
        make_plan(adult_config(), 1000, 0)


@pytest.mark.parametrize(
    ("steps", "held_out", "eval_every"),
    [(1000, 100, 50), (3, 100, 1), (1000, 6000, 200), (1000, 10**6, 1000), (1000, 0, None)],
)
def test_evaluation_draws_a_curve_as_far_as_that_is_cheap(
    adult_config, steps, held_out, eval_every
):
    config = adult_config("privacy=null", f"training={{steps: {steps}, batch_size: 100}}")
    assert make_plan(config, 1000, held_out).eval_every == eval_every


def test_a_written_eval_every_is_kept(adult_config):
    config = adult_config("privacy=null", "training.eval_every=7")
    assert make_plan(config, 2000, 10**6).eval_every == 7


@pytest.mark.parametrize("override", ["training.eval_every=7", "training.early_stopping={}"])
def test_a_key_that_needs_held_out_examples_is_refused_without_them(adult_config, override):
    with pytest.raises(ej.EntrenarError, match="needs held-out examples"):
        make_plan(adult_config(override), 2000, 0)


def test_more_epochs_than_a_step_counter_holds_are_refused(adult_config):
    with pytest.raises(ej.EntrenarError, match="epochs makes 1,000,000,000,000 steps"):
        make_plan(adult_config("training={epochs: 1e9, batch_size: 1}"), 1000, 0)
