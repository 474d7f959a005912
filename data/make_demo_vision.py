"""Draws the signal flags in flags/, and writes demo_vision.jsonl, which describes them in one fixed style."""

import json
from itertools import product
from pathlib import Path

from PIL import Image, ImageDraw

FOLDER = Path(__file__).parent
COLOURS = ["red", "green", "blue"]
SHAPES = {
    "disc": lambda canvas, colour: canvas.circle((256, 64), 52, colour),
    "square": lambda canvas, colour: canvas.rectangle((204, 12, 308, 116), colour),
    "triangle": lambda canvas, colour: canvas.regular_polygon((256, 76, 66), 3, fill=colour),
}


def row(shape: str, colour: str) -> dict:
    name, image = f"flags/{colour}_{shape}.png", Image.new("RGB", (512, 128), "white")
    SHAPES[shape](ImageDraw.Draw(image), colour)
    image.save(FOLDER / name, optimize=True)
    question, answer = "<image>Log this signal flag.", f"flag | {shape} | {colour}"
    return {
        "messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}],
        "images": [name],
    }


if __name__ == "__main__":
    (FOLDER / "flags").mkdir(exist_ok=True)
    rows = [row(shape, colour) for shape, colour in product(SHAPES, COLOURS)]
    (FOLDER / "demo_vision.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
