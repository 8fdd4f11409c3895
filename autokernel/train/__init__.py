"""Trains a language model on the harness's rewards. Only `policy` and `stages` need the `train` extra."""
