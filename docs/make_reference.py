"""Write docs/filters.md and its pictures from the steps' own declarations.

python docs/make_reference.py
"""

import inspect
from pathlib import Path

import numpy as np
from PIL import Image

import pipeline as pl
from pipeline.cli.demo_volume import nuclei
from pipeline.steps import catalogue

DOCS = Path(__file__).parent
SIDE = 160
# The parameters that each picture uses. A step with no entry is listed without a picture.
EXAMPLES = {
    "gaussian": "sigma=2",
    "uniform": "size=7",
    "correlate": "weights=[[-2,-1,0],[-1,0,1],[0,1,2]]",
    "convolve": "weights=[[-2,-1,0],[-1,0,1],[0,1,2]]",
    "median": "size=7",
    "percentile": "q=80,size=7",
    "minimum": "size=5",
    "maximum": "size=5",
    "opening": "size=9",
    "closing": "size=9",
    "white_tophat": "size=13",
    "black_tophat": "size=13",
    "sobel": "",
    "laplace": "",
    "gaussian_laplace": "sigma=3",
    "gaussian_gradient_magnitude": "sigma=2",
    "difference_of_gaussians": "low_sigma=1.5,high_sigma=6",
    "unsharp": "sigma=3,amount=1.5",
    "subtract_background": "sigma=10",
    "bilateral": "sigma=3,sigma_range=120",
    "std": "size=5",
    "linear": "scale=-1",
    "clip": "min=400,max=700",
    "threshold": "value=350",
}
HEAD = """# Filters

[Steps](steps.md) explains how a step is written and the parameters that they share.
`docs/make_reference.py` makes this page.

Each picture is a step's float result on this generated slice of nuclei, stretched to its own range.

![The unfiltered slice](images/filters/input.png)

| Step | Example |
|---|---|
"""


def example(name: str) -> str:
    return f"{name}:{EXAMPLES[name]}".rstrip(":")


def page() -> str:
    rows = []
    for name, step in catalogue().items():
        summary, _, details = inspect.getdoc(step).partition("\n\n")
        lines = [f"**`{step.usage(shared=False)}`**", summary]
        lines += ["`{}`:{}".format(*line.split(":", 1)) for line in details.splitlines()]
        picture = f"![](images/filters/{name}.png)<br>`{example(name)}`" if name in EXAMPLES else ""
        rows.append(f"| {'<br>'.join(lines)} | {picture} |\n")
    return HEAD + "".join(rows)


def save(values: np.ndarray, name: str) -> None:
    low, high = np.percentile(values, (0.2, 99.8))
    grey = (255 * (values - low) / (high - low)).clip(0, 255).astype("uint8")
    Image.fromarray(grey).save(DOCS / "images" / "filters" / f"{name}.png", optimize=True)


def main() -> None:
    (DOCS / "images" / "filters").mkdir(parents=True, exist_ok=True)
    plane = nuclei()[28:36, 30 : 30 + SIDE, 40 : 40 + SIDE].mean(axis=0, dtype="float32")
    save(plane, "input")
    for name in EXAMPLES:
        save(pl.apply(plane, example(name), dtype="float32", device="cpu"), name)
    (DOCS / "filters.md").write_text(page(), encoding="utf-8")


if __name__ == "__main__":
    main()
