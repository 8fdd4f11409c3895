"""Spreads the harness's work over devices: this machine's, or a Ray cluster's. `opening.open_pool` is the way in.

A node's Ray worker imports this package, so nothing is imported here.
"""
