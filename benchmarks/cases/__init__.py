"""The cases, a table for each family of ops."""

from benchmarks.cases import indexing, routing, segments

TABLES = {"routing": routing.CASES, "segments": segments.CASES, "indexing": indexing.CASES}
