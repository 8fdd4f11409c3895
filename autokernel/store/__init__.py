"""The database of runs: their tasks, candidates, verdicts, prompts, replies and cost."""

from autokernel.store.part import Part
from autokernel.store.rows import Attempt, Call, Exchange, Outcome, Reply, Role, RunInfo, RunState, Spend, StoredTask
from autokernel.store.run import Run
from autokernel.store.store import Store, open_store

__all__ = [
    "Attempt",
    "Call",
    "Exchange",
    "Outcome",
    "Part",
    "Reply",
    "Role",
    "Run",
    "RunInfo",
    "RunState",
    "Spend",
    "Store",
    "StoredTask",
    "open_store",
]
