"""The cases, a table for each family of ops."""

from benchmarks.cases import routing, segments

TABLES = {"routing": routing.CASES, "segments": segments.CASES}
