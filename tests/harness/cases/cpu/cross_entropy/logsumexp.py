"""accept: labels must stay integers and in range."""

from torch import nn


class ModelNew(nn.Module):
    def forward(self, logits, labels):
        kept = labels != -100
        losses = logits.logsumexp(1) - logits.gather(1, labels.clamp_min(0)[:, None])[:, 0]
        return (losses * kept).sum() / kept.sum()
