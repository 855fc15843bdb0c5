#!/usr/bin/env bash
# One rank for each GPU of this host, or RANKS ranks.
#   launch/one-host.sh generate --config configs/llama-3.1-8b.yaml --file book.txt --prompt "Who narrates?"
set -euo pipefail
exec torchrun --standalone --nproc-per-node "${RANKS:-gpu}" -m ringattn "$@"
