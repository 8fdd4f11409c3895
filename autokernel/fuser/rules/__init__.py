"""How each ATen op is written in the intermediate form. An op with no rule is left to torch."""

from autokernel.fuser.rules import layout, losses, pointwise, reductions, windows
from autokernel.fuser.rules.table import RULES, Call

__all__ = ["RULES", "Call", "layout", "losses", "pointwise", "reductions", "windows"]
