#!/usr/bin/env bash
# Train agents over several seeds, then draw the figures and tables. See --help and docs/benchmark.md.
here=$(dirname "$0")
python=python
if [[ -z ${VIRTUAL_ENV:-} && -x $here/.venv/bin/python ]]; then python=$here/.venv/bin/python; fi
exec "${PYTHON:-$python}" "$here/benchmark/run.py" "$@"
