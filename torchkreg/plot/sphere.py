"""A field on the sphere, as a map or a globe."""

import math
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.patches import Circle

from torchkreg.embeddings import LonLat
from torchkreg.layers.base import KernelLayer, require_layer
from torchkreg.plot.common import array, axes, dot_size

GRATICULE: dict[str, Any] = {"color": "black", "alpha": 0.2, "linewidth": 0.5}


def sphere_field(
    field: Any,
    *,
    view: tuple[float, float] | None = None,
    label: str | None = "",
    resolution: int = 240,
    ax: Axes | None = None,
    **colours: Any,
) -> Axes:
    """Colour the sphere by a field of numbers.

    Args:
        field: A layer fitted on longitude and latitude (n, 2) or unit vectors (n, 3). Or a function from
            longitudes and latitudes (m, 2), in degrees, to values (m,), where NaN leaves a blank. Or a pair
            of such coordinates and values, which are drawn as dots.
        view: The longitude and latitude from above which a globe is seen. By default, a map of the whole
            sphere: Mollweide's, unless `ax` has another projection or none.
        label: That of the colour bar. None leaves the bar out.
        resolution: Cells across the picture.
        colours: `cmap`, `vmin`, `vmax` and whatever else `pcolormesh` or `scatter` takes.
    """
    if isinstance(field, tuple):
        lonlat, values = array(field[0], "the coordinates"), array(field[1], "the values")
        if values.ndim != 1 or lonlat.shape != (len(values), 2):
            raise ValueError(f"dots need shapes (n, 2) and (n,); got {lonlat.shape} and {values.shape}")
        across, up = _on_map(lonlat) if view is None else _on_globe(lonlat, view)
    else:
        across, up, lonlat = _map_cells(resolution) if view is None else _globe_cells(resolution, view)
        values = _evaluate(field, lonlat.reshape(-1, 2)).reshape(lonlat.shape[:2])
    ax = axes(ax, (7, 3.4), projection="mollweide") if view is None else axes(ax, (4.4, 3.6))
    if view is None and ax.name != "rectilinear":
        across, up = np.radians(across), np.radians(up)
    colours = {"rasterized": True, **colours}
    if isinstance(field, tuple):
        if "norm" not in colours:  # The hidden side counts too, so that every view has the same colours.
            colours["norm"] = Normalize(colours.pop("vmin", None), colours.pop("vmax", None))
            colours["norm"].autoscale_None(np.ma.masked_invalid(values))
        drawn: Any = ax.scatter(across, up, c=values, **{"s": 2 * dot_size(len(values)), "lw": 0, **colours})
    else:
        drawn = ax.pcolormesh(across, up, values, **colours)
    if view is None:
        _frame_map(ax)
    else:
        drawn.set_clip_path(_frame_globe(ax, view))
    if label is not None:
        ax.figure.colorbar(drawn, ax=ax, label=label, shrink=0.7, pad=0.03)
    return ax


def _evaluate(field: Any, lonlat: np.ndarray) -> np.ndarray:
    query = torch.from_numpy(lonlat)
    if isinstance(field, KernelLayer):
        require_layer(field, whole=True)
        inputs = field.support_inputs
        if inputs.shape[1:] not in ((2,), (3,)):
            raise ValueError(
                f"the model needs longitude and latitude, or unit vectors; x is {tuple(inputs.shape)}"
            )
        if inputs.shape[1] == 3:
            query = LonLat()(query)
        elif any(isinstance(module, LonLat) and module.radians for module in field.modules()):
            query = query.deg2rad()
        field = field.predict
    values = array(field(query), "the field")
    if values.size != len(query):
        raise ValueError(
            f"the field must give one number for each of {len(query)} places; got {values.shape}"
        )
    return values


def _map_cells(resolution: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The cells' edges across and up, and their centres (rows, columns, 2)."""
    lon, lat = np.linspace(-180, 180, resolution + 1), np.linspace(-90, 90, resolution // 2 + 1)
    return lon, lat, np.stack(np.meshgrid((lon[1:] + lon[:-1]) / 2, (lat[1:] + lat[:-1]) / 2), -1)


def _on_map(lonlat: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return (lonlat[:, 0] + 180) % 360 - 180, lonlat[:, 1]


def _frame_map(ax: Axes) -> None:
    if ax.name == "rectilinear":
        ax.set(xlim=(-180, 180), ylim=(-90, 90), aspect="equal", xlabel="longitude", ylabel="latitude")
    else:
        ax.set_yticks(np.radians([-60, -30, 0, 30, 60]))
        ax.tick_params(labelbottom=False, labelsize="small")
    ax.grid(**GRATICULE)


def _camera(view: tuple[float, float]) -> np.ndarray:
    """Unit vectors (3, 3) to the right, upwards and towards the viewer."""
    towards = LonLat()(torch.tensor(view, dtype=torch.float64)).numpy()
    right = np.array([-math.sin(math.radians(view[0])), math.cos(math.radians(view[0])), 0])
    return np.stack([right, np.cross(towards, right), towards])


def _globe_cells(resolution: int, view: tuple[float, float]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    edges = np.linspace(-1, 1, resolution + 1)
    across, up = np.meshgrid(*[(edges[1:] + edges[:-1]) / 2] * 2)
    # Cells past the rim take the rim's value, and the outline clips them smoothly.
    seen = np.stack([across, up, np.sqrt((1 - across**2 - up**2).clip(0))], -1)
    x, y, z = np.moveaxis(seen @ _camera(view), -1, 0)
    return edges, edges, np.degrees(np.stack([np.arctan2(y, x), np.arctan2(z, np.hypot(x, y))], -1))


def _on_globe(lonlat: np.ndarray, view: tuple[float, float]) -> tuple[np.ndarray, np.ndarray]:
    """Where places (..., 2) appear, with NaN for those behind."""
    across, up, depth = np.moveaxis(LonLat()(torch.from_numpy(lonlat)).numpy() @ _camera(view).T, -1, 0)
    return np.where(depth >= 0, across, np.nan), up


def _frame_globe(ax: Axes, view: tuple[float, float]) -> Circle:
    meridians = np.stack(np.meshgrid(np.arange(-180.0, 180, 30), np.linspace(-90, 90, 181)), -1)
    parallels = np.stack(np.meshgrid(np.arange(-180.0, 181), np.arange(-60.0, 90, 30), indexing="ij"), -1)
    for lines in meridians, parallels:
        ax.plot(*_on_globe(lines, view), **GRATICULE)
    outline = Circle((0, 0), 1, fill=False, edgecolor="0.2", linewidth=0.8, zorder=3)
    ax.add_patch(outline)
    ax.set(xlim=(-1.02, 1.02), ylim=(-1.02, 1.02), aspect="equal")
    ax.set_axis_off()
    return outline
