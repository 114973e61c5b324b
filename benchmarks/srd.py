"""Creates a directory of symbolic links for each split of SRD, from the `pairs.csv` that docs/figures.md describes.

python benchmarks/srd.py SRD OUTPUT_DIRECTORY
"""

import csv
import sys
from pathlib import Path

MAX_SHIFT_PIXELS = 1.5
"""Training pairs with a larger misalignment are excluded."""


def read_split(srd_directory, split):
    """Return the rows of pairs.csv that belong to `split`."""
    with (srd_directory / "pairs.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["split"] == split]
    return [row for row in rows if split != "train" or float(row["shift_px"]) < MAX_SHIFT_PIXELS]


if __name__ == "__main__":
    srd_directory, output_directory = (Path(argument).resolve() for argument in sys.argv[1:])
    for split in ("train", "holdout", "test"):
        for column in ("shadow", "free"):
            (directory := output_directory / split / column).mkdir(parents=True)
            for row in read_split(srd_directory, split):
                (directory / Path(row["shadow"]).name).symlink_to(srd_directory / row[column])
