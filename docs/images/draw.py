"""Draw the README's picture: `python docs/images/draw.py`."""

from pathlib import Path

import matplotlib.pyplot as plt
from PIL import Image

import torchkreg as tk
from torchkreg import plot


def main() -> None:
    x, y, _ = tk.datasets.sphere_regression(5000)
    model = tk.ExtrinsicSmoother(tk.embeddings.LonLat()).fit(x, y)
    pictures = {
        "5000 noisy samples": (x, y),
        "the smoother, self-tuned": model,
        "the truth": lambda places: tk.datasets.sphere_field(model.embedding(places)),
    }
    figure, panels = plt.subplots(1, 3, figsize=(8.4, 3), layout="constrained")
    for ax, (title, field) in zip(panels, pictures.items(), strict=True):
        plot.sphere_field(field, view=(25, 20), label=None, cmap="viridis", vmin=-1.4, vmax=1.9, ax=ax)
        ax.set_title(title)
    path = Path(__file__).with_name("sphere.png")
    figure.savefig(path, dpi=100, bbox_inches="tight")
    # A palette makes the file a third of the size.
    Image.open(path).convert("RGB").quantize(kmeans=1).save(path, optimize=True)


if __name__ == "__main__":
    main()
