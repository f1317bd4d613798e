#!/usr/bin/env bash
set -euo pipefail
source "$(dirname "$0")/common.sh"

scripts/setup.sh python
"$VENV/bin/ruff" check .
"$VENV/bin/ruff" format --check --extend-exclude '*.md' .

if ! compgen -G 'examples/coordinator/*.py' >/dev/null; then
    say "examples/coordinator has no Python for mypy to check"
    exit
fi

# The example generates its gRPC stubs when it runs, so mypy needs a copy of its own.
stubs=$(mktemp -d)
trap 'rm -rf "$stubs"' EXIT
"$VENV/bin/python" -m grpc_tools.protoc --proto_path=proto --pyi_out="$stubs" proto/tabletd/v1/*.proto
MYPYPATH=$stubs "$VENV/bin/mypy" --strict examples/coordinator/*.py
