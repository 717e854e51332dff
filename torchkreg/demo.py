"""Regression on a sphere, from built-in data: `python -m torchkreg.demo`."""

import time

from torchkreg import ExtrinsicSmoother, datasets, embeddings


def main() -> None:
    train, held_out = datasets.sphere_regression(1000), datasets.sphere_regression(500, seed=1)
    start = time.perf_counter()
    model = ExtrinsicSmoother(embeddings.LonLat()).fit(train.x, train.y)
    predictions = model.predict(held_out.x)
    seconds = time.perf_counter() - start
    print(f"Smoothed {len(train.x)} noisy points on the sphere, and predicted {len(held_out.x)} others.")
    print(f"bandwidth chosen by leave-one-out: {model.bandwidth:.4f}")
    for name, guess in (
        ("smoother", predictions),
        ("constant", train.y.mean()),
        ("true function", held_out.truth),
    ):
        print(f"held-out RMSE of the {name}: {(guess - held_out.y).square().mean().sqrt():.4f}")
    print(f"time to tune and predict: {seconds:.2f} s")


if __name__ == "__main__":
    main()
