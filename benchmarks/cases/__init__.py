"""The cases, a table for each family of ops, and one of strided rows."""

from benchmarks.cases import indexing, layout, routing, segments, strides

TABLES = {
    "routing": routing.CASES,
    "layout": layout.CASES,
    "segments": segments.CASES,
    "indexing": indexing.CASES,
    "strides": strides.CASES,
}
