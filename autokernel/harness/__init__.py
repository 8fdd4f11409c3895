"""Judges candidates: `harness.core.Harness` is the way in, and docs/harness.md says how it decides.

The sandbox's fork server imports this package, so nothing is imported here.
"""
