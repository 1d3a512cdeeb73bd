"""Train the binary network that a model folder's model.yaml describes.

    python scripts/train.py my-model --data fashion-mnist --test fashion-mnist --flip --minutes 2

docs/training.md explains the recipe.
"""

import argparse
import json
import sys

from bnn.errors import BnnError, RunError
from bnn.files import expanded, require


def positive(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise ValueError(text)
    return float(text)


def parse_options(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    sources = "labelled files or folders, fashion-mnist, cifar10 or mnist"
    add("model", type=expanded, help="a folder that holds model.yaml")
    add("--data", nargs="+", required=True, help=f"training images: {sources}")
    add("--test", nargs="+", default=[], help="test images, scored once, after the model is saved")
    add("--data-layout", metavar="NCHW|NHWC", help="how flat rows hold colour pictures")
    add("--picture-range", metavar="LO,HI", help="the range of 16-bit, signed or float pictures")
    add("--output", type=expanded, help="the folder to write (default: the model's own)")
    add("--overwrite", action="store_true", help="replace a model and record that are there")
    length = parser.add_mutually_exclusive_group().add_argument
    length("--epochs", type=positive, default=100, help="passes over the data (default: 100)")
    length("--minutes", type=positive, help="train by the clock instead")
    add("--validation", type=float, default=0.02, help="the share held out (default: 0.02)")
    add("--shift", type=int, help="the most pixels to move images by (default: 1 for pictures)")
    add("--flip", action="store_true", help="mirror images too; wrong for digits and letters")
    add("--no-cutmix", action="store_true", help="never paste one image's patch on another")
    add("--no-teacher", action="store_true", help="learn from the labels alone")
    add("--batch", type=int, default=256, help="images for each step (default: 256)")
    add("--rate", type=positive, default=0.004, help="the peak learning rate (default: 0.004)")
    add("--seed", type=int, default=0)
    add("--device", help="cpu or cuda[:K] (default: a GPU, if any)")
    add("--compile", action=argparse.BooleanOptionalAction, help="default: only on a GPU")
    options = parser.parse_args(arguments)
    if not 0 <= options.validation < 1 or options.batch < 2 or (options.shift or 0) < 0:
        parser.error("--validation must be in 0..1, --batch at least 2, and --shift at least 0")
    return options


def main(arguments: list[str] | None = None) -> int:
    try:
        options = parse_options(arguments)
        require("torch", "train")
        from training.recipe import train_and_save

        print(json.dumps(train_and_save(options), indent=2))
    except (BnnError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1 if isinstance(error, RunError | OSError) else 2
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
