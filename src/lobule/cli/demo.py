"""`lobule demo`."""

from pathlib import Path

from lobule.cli.analyze import analyze
from lobule.cli.console import print_message
from lobule.cli.options import Output


def demo(output: Output = Path("lobule-demo")) -> None:
    """Analyze simulated examples with the bundled models."""
    from lobule.simulation.examples import write_examples

    manifest = write_examples(output / "simulated")
    print_message(f"Analyzing the simulated examples in {manifest.parent}")
    analyze([str(manifest)], output)
