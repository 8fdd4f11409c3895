"""Benchmarks: reading suites, running them a problem at a time, scoring them and comparing runs."""
