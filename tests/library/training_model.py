"""A small classifier to train. Run as a script, it is one process of a two-process DDP job."""

import copy
import sys

import torch
import torch.nn.functional as F
from torch import distributed, nn

import autokernel


class Classifier(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.up, self.norm, self.down = nn.Linear(16, 32), nn.LayerNorm(32), nn.Linear(32, 10)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x, labels):
        return F.cross_entropy(self.down(self.dropout(self.norm(F.gelu(self.up(x))))), labels)


def batch(seed, rows=24):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(rows, 16, generator=generator), torch.randint(10, (rows,), generator=generator)


def train(model, steps, first_seed=0):
    """The losses of training with fused AdamW and two batches a step, and of an evaluation after each step."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, fused=True)
    losses = []
    for _ in range(steps):
        model.train()
        for seed in (first_seed, first_seed + 1):
            loss = model(*batch(seed))
            loss.backward()
            losses.append(loss.item())
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            losses.append(model.eval()(*batch(99)).item())
    return torch.tensor(losses)


def main(rank, store, library):
    distributed.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    eager = Classifier()
    applied = autokernel.apply(copy.deepcopy(eager), library)
    # Buckets this small make Dynamo split the graph, as it does for a large model.
    distributed._DEFAULT_FIRST_BUCKET_BYTES = 256
    models = [nn.parallel.DistributedDataParallel(each, bucket_cap_mb=1e-3) for each in (eager, applied)]
    losses = [train(each, 3, first_seed=2 * rank) for each in models]
    counts = {name: each.hits for name, each in autokernel.hits(models[1]).items()}
    torch.save((losses, applied.state_dict(), counts), f"{store}-{rank}.pt")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), *sys.argv[2:])
