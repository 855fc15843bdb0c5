#!/usr/bin/env bash
# The service on every GPU of this host, or on RANKS ranks. A ring that fails is started again, and its
# documents come back from DOCUMENTS. SIGTERM drains it and ends the loop.
#   RINGATTN_API_KEY=... launch/serve.sh --config configs/llama-3.1-8b.yaml --host 0.0.0.0
set -uo pipefail
stopping=
trap 'stopping=1; kill -TERM "$ring"' TERM INT
while :; do
    ringattn serve --ranks "${RANKS:-$(nvidia-smi -L | wc -l)}" --document-dir "${DOCUMENTS:-documents}" "$@" &
    ring=$!
    wait "$ring"
    status=$?
    if [[ $stopping ]]; then wait; exit 0; fi
    if ((status == 0 || status == 2)); then exit "$status"; fi  # 2 is a mistake in the options
    sleep 1
done
