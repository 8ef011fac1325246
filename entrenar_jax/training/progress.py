"""Shows how far a run is and what it has spent.

It shows no times: how long a step takes depends on the batch's true size, which is private.
"""

import contextlib
from collections.abc import Callable, Generator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from entrenar_jax.privacy.config import DpSgdConfig
from entrenar_jax.privacy.search import round_up

_REPORTS = 10


@contextlib.contextmanager
def show_progress(steps: int, privacy: DpSgdConfig | None) -> Generator[Callable[[int], None]]:
    """Gives a function to call after each step: a bar on a terminal, and ten lines elsewhere."""
    console = Console(stderr=True, highlight=False, markup=False)
    columns = (
        TextColumn("step"),
        MofNCompleteColumn(),
        BarColumn(),
        TextColumn("{task.description}"),
    )
    # Each figure costs a call to the accountant.
    reported = {-(-steps * i // _REPORTS) for i in range(1, _REPORTS + 1)}
    with Progress(*columns, console=console, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=steps)

        def advance(step: int) -> None:
            bar.update(task, completed=step)
            if step not in reported:
                return
            if console.is_terminal:
                bar.update(task, description=f"{_spent(privacy, step)} at step {step}")
            else:
                console.print(f"step {step}/{steps}  {_spent(privacy, step)}")

        yield advance


def _spent(privacy: DpSgdConfig | None, step: int) -> str:
    if privacy is None:
        return "not private"
    return f"epsilon {round_up(privacy.epsilon_spent(step)):g} of {privacy.budget.epsilon:g}"
