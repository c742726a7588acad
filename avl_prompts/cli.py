"""The `avl-prompts` command."""

import sys
import warnings
from collections.abc import Sequence

import tyro
from rich.console import Console

from avl_prompts.experiments.settings import RunSettings


def main(args: Sequence[str] | None = None) -> None:
    try:
        settings = tyro.extras.subcommand_cli_from_dict(
            {"run": RunSettings},
            prog="avl-prompts",
            description="Prompt methods for continual learning.",
            args=args,
        )
        _run(settings)
    except (ValueError, OSError, FloatingPointError) as error:
        sys.exit(f"avl-prompts: error: {error}")
    except KeyboardInterrupt:
        print("avl-prompts: interrupted", file=sys.stderr)
        sys.exit(130)


def _run(settings: RunSettings) -> None:
    warnings.filterwarnings("ignore", "no QP solver found")  # Only Avalanche's GEM needs one.
    # These load torch and Avalanche, so they wait until the arguments are known to be good.
    from avl_prompts.experiments.display import result_table
    from avl_prompts.experiments.runner import run

    console = Console(markup=False, emoji=False, highlight=False)
    console.print(result_table(run(settings, console)))
    console.print(f"Results and TensorBoard events are in {settings.out}", soft_wrap=True)
