"""Numbers as spreadsheets write them."""

import math
import re

NOT_A_NUMBER = "is not a number"

_FULL_WIDTH = {chr(ord(sign) + 0xFEE0): sign for sign in "0123456789+-.,"}
_PLAIN = str.maketrans({"−": "-", "\u00a0": " ", "\u202f": " ", "’": "'", **_FULL_WIDTH})
_ZERO = re.compile(r"[-+]?(0+[.,]?|[.,]0)0*(e[-+]?\d+)?")
# With one separator before exactly three digits, a number could be either a fraction or thousands.
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_WRITTEN_WITH = {
    mark: re.compile(
        rf"[-+]?(?=[{mark}]?\d)(\d*|[1-9]\d{{0,2}}([{other} ']\d{{3}})+)([{mark}]\d*)?(e[-+]?\d+)?"
    )
    for mark, other in (".,", ",.")
}


def _plain(cell: str) -> str:
    return (cell if cell.isascii() else cell.translate(_PLAIN)).strip().replace("E", "e")


def is_zero(cell: str) -> bool:
    return bool(_ZERO.fullmatch(_plain(cell)))


def marks(cell: str) -> list[str]:
    """The decimal marks under which `cell` is a number."""
    return [mark for mark, pattern in _WRITTEN_WITH.items() if pattern.fullmatch(_plain(cell))]


def parse(mark: str | None, given: bool, cell: str) -> float:
    """The finite number in `cell`. The file's decimal `mark` was `given` by the user, or seen in a cell."""
    if mark == "." and "_" not in cell:
        try:  # Most cells need no more, and this is several times quicker.
            if math.isfinite(value := float(cell)):
                return value
        except ValueError:
            pass
    text = _plain(cell)
    if not given and text[-4:-3] != mark and _AMBIGUOUS.fullmatch(text):
        raise ValueError(
            f"{cell!r} could be a fraction or thousands; say which mark is the decimal one, "
            "with decimal='.' or decimal=','"
        )
    if _WRITTEN_WITH[mark or "."].fullmatch(text):
        digits = text.replace("." if mark == "," else ",", "").replace(" ", "").replace("'", "")
        if math.isfinite(value := float(digits.replace(",", "."))):
            return value
    elif marks(text):
        raise ValueError(f"{cell!r} does not have the decimal mark of the other cells, {mark!r}")
    raise ValueError(f"{cell!r} {NOT_A_NUMBER}" if text else "the cell is empty")
