"""Prefill over a slow link against loopback. Two network namespaces play the hosts, so it needs root."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.common import SMOL, in_turns, show, yarn


def sh(line):
    subprocess.run(line.split(), check=True)


def make_hosts(stack, rate):
    hosts = [f"ringattn-{os.getpid()}-{index}" for index in range(2)]
    for host in hosts:
        sh(f"ip netns add {host}")
        stack.callback(sh, f"ip netns delete {host}")
    sh(f"ip link add wire netns {hosts[0]} type veth peer name wire netns {hosts[1]}")
    for index, host in enumerate(hosts):
        sh(f"ip -n {host} address add 10.77.0.{index + 1}/24 dev wire")
        for device in ("lo", "wire"):
            sh(f"ip -n {host} link set {device} up")
        sh(f"tc -n {host} qdisc add dev wire root tbf rate {rate} burst 256kb latency 20ms")
    return hosts


def prefill_seconds(hosts, model, args):
    apart = hosts[0] != hosts[1]
    shared = {"WORLD_SIZE": "2", "MASTER_PORT": "29500", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    shared |= {
        "MASTER_ADDR": "10.77.0.1" if apart else "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "wire" if apart else "lo",
    }
    with tempfile.TemporaryDirectory() as output:
        bench = "-m ringattn bench --measure prefill --rank-counts 2 --warmup 0 --repeats 1"
        bench += f" --lengths {args.length}"
        flags = [
            *bench.split(),
            "--model",
            model,
            "--output",
            output,
            *(["--file", args.file] if args.file else []),
        ]
        for name, value in yarn(args.length).items():
            flags += [f"--{name.replace('_', '-')}", json.dumps(value)]
        ranks = [
            subprocess.Popen(
                ["ip", "netns", "exec", host, sys.executable, *flags],
                env=os.environ | shared | {"RANK": str(rank)},
            )
            for rank, host in enumerate(hosts)
        ]
        assert [rank.wait() for rank in ranks] == [0, 0]
        return json.loads(Path(output, "bench.json").read_text())["rows"][0]["seconds"]


def main():
    from ringattn.config.checkpoint import Checkpoint

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--file", help="real text to prompt with")
    parser.add_argument("--length", type=int, default=16384)
    parser.add_argument("--rate", default="1gbit")
    parser.add_argument("--repeats", type=int, default=2)
    args = parser.parse_args()
    model = str(Checkpoint(args.model).weight_files()[0].parent)  # the namespaces cannot reach the hub
    with ExitStack() as stack:
        hosts = make_hosts(stack, args.rate)
        places = {"loopback": [hosts[0]] * 2, args.rate: hosts}
        runs = {name: partial(prefill_seconds, place, model, args) for name, place in places.items()}
        medians = show(f"First token at {args.length:,}", in_turns(runs, args.repeats))
    print(f"The link costs {medians[args.rate] / medians['loopback'] - 1:.1%}")


if __name__ == "__main__":
    main()
