#!/usr/bin/env bash
set -euo pipefail
source "$(dirname "$0")/common.sh"

scripts/setup.sh python
"$VENV/bin/ruff" check .
"$VENV/bin/ruff" format --check --extend-exclude '*.md' .
"$VENV/bin/mypy" --strict examples/coordinator/*.py scripts/*.py
# Its stub is generated.
"$VENV/bin/mypy" --strict --ignore-missing-imports --disable-error-code import-untyped examples/shop/shop.py
"$VENV/bin/mypy" --config-file compat/mypy.ini compat/python compat/support
"$VENV/bin/mypy" --config-file compat/mypy.ini tests/upgrade
