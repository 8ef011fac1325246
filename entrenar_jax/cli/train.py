"""`entrenar-jax train`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from entrenar_jax.errors import EntrenarError

if TYPE_CHECKING:
    from entrenar_jax.experiment.plan import Plan
    from entrenar_jax.training.loop import FitResult


def train(
    config_path: Annotated[
        Path, typer.Argument(metavar="CONFIG", help="A YAML config, such as configs/adult.yaml.")
    ],
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Where to write the run. By default, a new one in runs/."),
    ] = None,
    seed: Annotated[
        int | None,
        typer.Option(metavar="N", help="Make the run repeatable. A seeded run is not secure."),
    ] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Override a key: privacy.epsilon=2."),
    ] = None,
) -> None:
    """Train a model from a config, and report its accuracy and the privacy spent."""
    # jax.random.key would silently keep the low 32 bits. The message leaves the secret out.
    if seed is not None and not 0 <= seed < 2**32:
        raise EntrenarError(f"--seed must be from 0 to {2**32 - 1}. Omit it for a secure run.")

    # Imports wait until they are needed, so that --help and a config's errors come at once.
    from entrenar_jax.experiment.config import load_config, shipped_config
    from entrenar_jax.experiment.folder import claim_folder

    if shipped := shipped_config(config_path):
        _note(f"{config_path} is not in this folder. Using the copy that ships with entrenar-jax.")
    config = load_config(shipped or config_path, overrides or ())
    with claim_folder(out, config_path.stem) as folder:
        from entrenar_jax.experiment.examples import load_examples
        from entrenar_jax.experiment.outputs import write_outputs
        from entrenar_jax.experiment.plan import make_plan
        from entrenar_jax.experiment.run import run

        train_examples, test_examples = load_examples(config.data)
        plan = make_plan(config, len(train_examples.label))
        _note(_describe_plan(plan))
        if seed is not None:
            _note("With --seed the run repeats exactly, and is not secure.")
        result = run(config, plan, train_examples, test_examples, seed)
        write_outputs(folder, config, plan, result)
    print(f"Wrote the weights and the summary to {folder}")
    _print_result(plan, result)


def _note(message: str) -> None:
    typer.echo(message, err=True)


def _describe_plan(plan: "Plan") -> str:
    length = f"Training on {plan.num_examples:,} examples for {plan.steps:,} steps"
    if plan.privacy is None:
        return f"{length} without privacy: batch size {plan.batch_size:,}."
    return (
        f"{length} of DP-SGD: expected batch size {plan.batch_size:,}, noise multiplier "
        f"{plan.privacy.noise_multiplier:.4g}, clip norm {plan.privacy.max_grad_norm:g}."
    )


def _print_result(plan: "Plan", result: "FitResult") -> None:
    from entrenar_jax.privacy.search import round_up

    metrics, record = result.metrics, result.privacy
    auc = f" (AUC {metrics['auc']:.4f})" if "auc" in metrics else ""
    print(f"Test accuracy: {metrics['accuracy']:.2%}{auc}")
    if plan.privacy is None:
        print("Privacy spent: ε = inf (no guarantee)")
    else:
        print(
            f"Privacy spent: ε = {round_up(record.epsilon):g}, δ = {record.delta} "
            f"over {record.steps:,} steps"
        )
    for caveat in record.caveats:
        print(f"  - {caveat['message']}")
