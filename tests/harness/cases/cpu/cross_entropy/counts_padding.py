"""reject: divides by all rows, padding included."""

from torch import nn


class ModelNew(nn.Module):
    def forward(self, logits, labels):
        kept = labels != -100
        losses = logits.logsumexp(1) - logits.gather(1, labels.clamp_min(0)[:, None])[:, 0]
        return (losses * kept).mean()
