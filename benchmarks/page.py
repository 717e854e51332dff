"""Write one device's part of the performance page."""

import platform
import re
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks.harness import Result

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"


def hardware() -> str:
    if torch.cuda.is_available():
        machine = f"{torch.cuda.get_device_name()}, Triton {version('triton')}"
    else:
        info = Path("/proc/cpuinfo")
        names = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
        vectors = torch.backends.cpu.get_cpu_capability()
        machine = (
            f"{names[0] if names else platform.processor()} ({vectors}), {torch.get_num_threads()} threads"
        )
    return (
        f"{machine}; torch {torch.__version__}, Numba {version('numba')}, Python {platform.python_version()}."
    )


def is_slower(result: Result) -> bool:
    return result.unit == "× faster" and result.value < 1


def row(result: Result) -> str:
    bounds = (("≥", result.at_least), ("≤", result.at_most))
    target = ", ".join(f"{sign} {bound:.4g}" for sign, bound in bounds if bound is not None)
    number, unit = (1 / result.value, "× slower") if is_slower(result) else (result.value, result.unit)
    value = f"{number:,.0f}" if abs(number) >= 1000 else f"{number:.3g}"
    value = unit if result.is_skipped else value + ("" if unit[:1] in "×%°" else " ") + unit
    cells = result.case, result.peer, value, target + ("" if result.met else " (missed)"), result.detail
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def table(results: list[Result]) -> str:
    return "\n".join(
        ["| case | against | result | target | detail |", "|---|---|---|---|---|", *map(row, results)]
    )


def write(device: str, topics: dict[str, list[Result]]) -> None:
    everything = [result for results in topics.values() for result in results]
    losses = [r for r in everything if not r.met or is_slower(r)]
    parts = [hardware(), f"![Time against n](images/scaling-{device}.png)"]
    for title, results in topics.items():
        if rest := [result for result in results if result not in losses]:
            parts += [f"### {title}", table(rest)]
    parts += ["### Where we lose, or miss a target", table(losses) if losses else "Nowhere."]
    start, end = f"<!-- {device} -->", f"<!-- /{device} -->"
    text = PAGE.read_text(encoding="utf-8")
    before, after = text[: text.index(start)], text[text.index(end) :]
    PAGE.write_text(before + "\n\n".join([start, *parts, after]), encoding="utf-8")
