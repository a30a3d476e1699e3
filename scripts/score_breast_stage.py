"""Print the Dice of a model's `breast` stage on each volume of a split that has a `breast_mask`.

`lobule evaluate` scores only the outputs of a model's task, and a tumour model outputs no breast mask.
"""

import argparse
from pathlib import Path

import lobule
from lobule.datasets.manifest import read_manifest, select_split
from lobule.datasets.samples import read_channels, read_label
from lobule.metrics.overlap import compute_overlap
from lobule.models.card import BREAST_STAGE


def print_breast_scores(model_directory: Path, dataset: Path, split: str) -> None:
    model = lobule.load_model(model_directory)
    input_names = model.predictors[BREAST_STAGE].stage.inputs
    for row in select_split(read_manifest(dataset), split):
        if "breast_mask" in row.paths:
            channels = read_channels(row, input_names)
            logits = model.predict_logits(channels, stages=[BREAST_STAGE])[BREAST_STAGE]
            reference = read_label(row, "breast_mask", logits.grid)
            print(f"{row.case}: {compute_overlap(logits.array > 0, reference.array > 0).dice:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_directory", type=Path)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--split", default="test")
    print_breast_scores(**vars(parser.parse_args()))
