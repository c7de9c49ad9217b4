#!/usr/bin/env bash
# Train every agent over several seeds, then draw the figures and tables. See --help and docs/benchmark.md.
exec "${PYTHON:-python}" "$(dirname "$0")/benchmark/run.py" "$@"
