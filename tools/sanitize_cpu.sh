#!/usr/bin/env bash
# Builds into build/sanitized with GCC's AddressSanitizer and UBSan, and runs the CPU tests on that build.
# The first report ends the process. Arguments go to pytest: choose tests with -k.
set -euo pipefail
cd "$(dirname "$0")/.."

MMOPS_SANITIZE=1 python setup.py --quiet build --build-lib build/sanitized

# Python is not instrumented, so the runtime must be loaded first, and libstdc++ with it for it to see throws.
runtime() { "${CXX:-c++}" -print-file-name="$1"; }
preload="$(runtime libasan.so) $(runtime libstdc++.so)"
cd build/sanitized  # so that this copy of the package is the one imported
LD_PRELOAD=$preload ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=print_stacktrace=1 \
  python -m pytest ../../tests --capture=sys -m 'not (cuda or slow or large)' "$@"
