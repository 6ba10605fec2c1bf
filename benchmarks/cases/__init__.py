"""The cases, a table for each family of ops."""

from benchmarks.cases import indexing, layout, routing, segments

TABLES = {
    "routing": routing.CASES,
    "layout": layout.CASES,
    "segments": segments.CASES,
    "indexing": indexing.CASES,
}
