"""Real text, photographs and speech, from Debian's packages and from scikit-image."""

import gzip
import random
import re
import subprocess
from collections.abc import Callable, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torchvision.transforms import v2

JARGON = Path("/usr/share/doc/jargon-text/jargon.txt.gz")
PHOTOGRAPHS = {
    "/usr/share/doc/opencv-doc/examples/data": "aero1.jpg aloeL.jpg apple.jpg baboon.jpg "
    "basketball1.png board.jpg box_in_scene.png building.jpg butterfly.jpg chicky_512.png "
    "fruits.jpg graf1.png home.jpg left.jpg leuvenA.jpg licenseplate_motion.jpg messi5.jpg "
    "orange.jpg rubberwhale1.png smarties.png squirrel_cls.jpg stuff.jpg sudoku.png",
    "/usr/share/backgrounds/mate/nature": "Aqua.jpg Dune.jpg FreshFlower.jpg Garden.jpg "
    "GreenMeadow.jpg LadyBird.jpg RainDrops.jpg Storm.jpg TwoWings.jpg YellowFlower.jpg",
    str(files("skimage") / "data"): "astronaut.png camera.png chelsea.png coffee.png coins.png "
    "motorcycle_left.png rocket.jpg",
}
VOICES = ("en-us", "en-gb", "en-us+f3", "en-gb-scotland")


def sentences() -> list[str]:
    """Returns the Jargon File's sentences of 28 to 60 words, in a shuffled but fixed order."""
    text = " ".join(gzip.decompress(JARGON.read_bytes()).decode().split())
    prose = re.compile(r"[A-Z][A-Za-z0-9 ,;'()-]+\.")
    found = {each for each in re.split(r"(?<=\.) ", text) if prose.fullmatch(each)}
    chosen = sorted(each for each in found if 28 <= len(each.split()) <= 60)
    random.Random(0).shuffle(chosen)
    return chosen


def crops(counts: Sequence[int], normalize: Callable[[Any], Any]) -> NDArray[np.float32]:
    """Returns two runs of crops of 224 pixels, by photograph. None gives crops to both runs."""
    paths = [Path(folder, name) for folder, names in PHOTOGRAPHS.items() for name in names.split()]
    random.Random(0).shuffle(paths)
    torch.manual_seed(0)
    crop = v2.Compose(
        [
            v2.RandomResizedCrop(224, scale=(0.25, 1)),
            v2.RandomHorizontalFlip(),
            v2.ToImage(),
            v2.ToDtype(torch.float32, scale=True),
            normalize,
        ]
    )
    rows = []
    for count, half in zip(counts, (paths[::2], paths[1::2]), strict=True):
        pictures = [Image.open(path).convert("RGB") for path in half]
        drawn = [crop(pictures[row % len(pictures)]) for row in range(count)]
        rows += [it for first in range(len(pictures)) for it in drawn[first :: len(pictures)]]
    return torch.stack(rows).numpy()


def speech(count: int) -> list[NDArray[np.float64]]:
    """Returns clips at 16 kHz, in each of which espeak-ng reads two sentences."""
    texts = sentences()
    clips = []
    for row in range(count):
        text = " ".join(texts[2 * row : 2 * row + 2])
        wave = subprocess.check_output(["espeak-ng", "--stdout", "-v", VOICES[row % 4], text])
        levels = np.frombuffer(wave[44:], np.int16) / 32768
        times = np.arange(0, len(levels), 22050 / 16000)
        clips.append(np.interp(times, np.arange(len(levels)), levels))
    return clips
