"""The pictures that a model with a projector is shown, and what it is asked about them."""

import re
from base64 import b64encode

import numpy as np

COLOURS = {"green": (0, 160, 0), "red": (220, 0, 0)}  # The first is not one that a blind model would guess.
QUESTION = "What colour is the rectangle? Answer in one word."


def in_words(colour: str) -> str:
    """The same question without a picture. It shows whether the model can answer at all."""
    return f"A picture shows a {colour} rectangle. {QUESTION}"


def names(reply: str, colour: str) -> bool:
    return bool(re.search(rf"\b{colour}\b", reply, re.IGNORECASE))


def rectangle(colour: str) -> str:
    """On white, as a PPM file in base64. It is wide, so that a tower that cuts tiles has fewer to encode."""
    pixels = np.full((128, 512, 3), 255, np.uint8)
    pixels[16:-16, 64:-64] = COLOURS[colour]
    return b64encode(b"P6 512 128 255\n" + pixels.tobytes()).decode()
