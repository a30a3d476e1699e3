"""Data and settings with which the built-in recipes train in seconds."""

from functools import cache

from lobule.simulation.cohort import simulate_cohort

# For any recipe of a published method.
TINY_METHOD = [
    f"stages.*.{setting}"
    for setting in (
        "view.size=32",
        "network.width=0.06",
        "network.layers=1",
        "network.backbone=test_resnet",
        "network.pretrained=false",
        "optimisation.batch=4",
        "optimisation.steps=2",
        "optimisation.validate_every=2",
    )
]
# The lesion stage of tr-imunet trains within the predicted breast, so that must not be empty.
CONVERGED_BREAST = [
    f"stages.breast.optimisation.{setting}"
    for setting in ("steps=30", "learning_rate=0.01", "validate_every=30")
]


@cache
def simulate_volumes(base_directory):
    """Return a manifest of five coarse studies with all four sequences. The last two are `test`."""
    manifest = simulate_cohort(base_directory / "method-volumes", 5, seed=2011, pixel_mm=3)
    lines = manifest.read_text().splitlines()
    manifest.write_text("\n".join([*lines[:4], *(line.replace(",train,", ",test,") for line in lines[4:])]))
    return manifest


def format_overrides(overrides):
    return [word for override in overrides for word in ("--set", override)]


def list_figures(directory):
    return {path.stem for path in directory.glob("*.png")}
