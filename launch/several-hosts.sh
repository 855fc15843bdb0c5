#!/usr/bin/env bash
# Run this on every host, with HOST_RANK from 0 to HOSTS - 1. Host 0, at HEAD, reads the files and prints.
#   HEAD=10.0.0.1 HOSTS=2 HOST_RANK=0 launch/several-hosts.sh generate --config ... --file book.txt
# Traffic between ranks is neither encrypted nor authenticated: use a trusted network.
# On a host with several interfaces, set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME.
set -euo pipefail
exec torchrun --nnodes "${HOSTS:?the number of hosts}" --node-rank "${HOST_RANK:?from 0 to HOSTS - 1}" \
    --master-addr "${HEAD:?the address of host 0}" --master-port "${PORT:-29500}" \
    --nproc-per-node "${RANKS:-gpu}" -m ringattn "$@"
