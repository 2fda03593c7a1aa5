"""Draws circles, and writes two questions about each picture: python recipes/examples/circles.py FOLDER"""

import json
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

COLOURS = ("red", "green", "blue")


def write(path: Path, pictures: int, seed: int, vary: bool = True) -> None:
    """With `vary`, no two pictures are alike."""
    choices = random.Random(seed)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        for number in range(pictures):
            colour = choices.choice(COLOURS)
            count = choices.randint(1, 4)
            picture = Image.new("RGB", (512, 512), "white")
            for circle in range(count):
                left = 20 + 120 * circle + (choices.randint(-8, 8) if vary else 0)
                top = choices.randint(20, 390) if vary else 200
                ImageDraw.Draw(picture).ellipse([left, top, left + 100, top + 100], fill=colour)
            name = f"{path.stem}{number}.png"
            picture.save(path.with_name(name))
            for question, answer in (("How many circles?", str(count)), ("What colour are they?", colour)):
                print(json.dumps({"images": [name], "question": question, "answer": answer}), file=file)


if __name__ == "__main__":
    write(Path(sys.argv[1], "train.jsonl"), pictures=80, seed=0)
    write(Path(sys.argv[1], "test.jsonl"), pictures=20, seed=1)
