"""How numbers are written, in the terminal and in reports."""


def figure(number: float | None, unit: str = "") -> str:
    """Three significant digits with no exponent, or a dash for what was not measured."""
    if number is None:
        return "-"
    decimals = max(0, 2 - int(f"{number:.2e}".partition("e")[2]))
    return f"{number:.{decimals}f}{unit}"
