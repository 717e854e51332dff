"""A small table with a column of each kind."""

import numpy as np
import pandas as pd


def sales(n, seed=0):
    """A frame with gaps in two columns, and targets that depend on its `price` and `shop`."""
    random = np.random.default_rng(seed)
    price, shop = random.uniform(1, 5, n).round(3), random.integers(3, size=n)
    x = pd.DataFrame(
        {
            "price": price,
            "shop": np.array(["north", "south", "007"])[shop],
            "day": pd.Timestamp("2024-03-01") + pd.to_timedelta(random.integers(6, size=n), unit="D"),
            "open": random.random(n) < 0.5,
        }
    )
    x.loc[4::17, "price"], x.loc[7::19, "day"] = np.nan, pd.NaT
    return x, price + 2 * shop + 0.1 * random.standard_normal(n)
