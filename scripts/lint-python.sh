#!/usr/bin/env bash
set -euo pipefail
source "$(dirname "$0")/common.sh"

scripts/setup.sh python
"$VENV/bin/ruff" check .
"$VENV/bin/ruff" format --check --extend-exclude '*.md' .
"$VENV/bin/mypy" --strict examples/coordinator/*.py
