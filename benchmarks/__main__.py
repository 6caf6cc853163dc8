"""Checks each workload's results against its peers', then times them all in turns."""

import argparse
import re
from functools import partial

import torch

from benchmarks import attention, measure, models, row_ops
from benchmarks.workload import OURS, Workload
from torchx_ops.ops.library import INSTRUCTION_SET

WORKLOADS = {**attention.WORKLOADS, **row_ops.WORKLOADS, **models.WORKLOADS}
COLUMNS = ("Work", "Ours", "Of ceiling", "Peer", "Peer's time", "Speed-up", "Target", "Peak MB")


def check(workload: Workload) -> None:
    """Without dropout, since peers draw other masks."""
    ours = [x.detach().clone() for x in workload.contenders[OURS](0.0)]
    for name, contender in workload.contenders.items():
        for index, (mine, theirs) in enumerate(zip(ours, contender(0.0), strict=True)):
            error = (mine - theirs).norm() / theirs.norm()
            if not error < 2e-3:
                raise SystemExit(f"result {index} differs from that of {name} by {error:.1e}")


def report(name: str, workload: Workload, ceilings: tuple[float, float], budget: float) -> None:
    calls = {who: partial(run, workload.dropout) for who, run in workload.contenders.items()}
    seconds = measure.interleaved_seconds(calls, budget)
    megabytes = {who: measure.peak_bytes(call) / 1e6 for who, call in calls.items()}
    ours = seconds.pop(OURS)
    share = max(workload.flops / ceilings[0], workload.bytes / ceilings[1]) / ours
    lead = [name, f"{ours * 1e3:,.2f} ms", f"{share:.0%}" if share else ""]
    for peer, time in seconds.items():
        target = workload.targets.get(peer)
        verdict = f"{target:g}×{' MISSED' * (time / ours < target)}" if target else ""
        memory = f"{megabytes[OURS]:,.0f} / {megabytes[peer]:,.0f}"
        print_row(*lead, peer, f"{time * 1e3:,.2f} ms", f"{time / ours:.2f}×", verdict, memory)
        lead = [""] * len(lead)


def print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="runs the workloads that match it")
    parser.add_argument("--seconds", type=float, default=4, help="least time for each workload")
    options = parser.parse_args()
    names = [name for name in WORKLOADS if re.search(options.pattern, name)]
    if not names:
        parser.error("no workload matches; there are:\n  " + "\n  ".join(WORKLOADS))

    ceilings = measure.ceilings()
    print(f"torch {torch.__version__}, {INSTRUCTION_SET}, {torch.get_num_threads()} threads")
    print(f"ceilings: {ceilings[0] / 1e9:,.0f} GFLOP/s, {ceilings[1] / 1e9:,.0f} GB/s\n")
    print_row(*COLUMNS)
    print_row(*["---"] * len(COLUMNS))
    for name in names:
        torch.manual_seed(0)
        workload = WORKLOADS[name]()
        check(workload)
        report(name, workload, ceilings, options.seconds)


if __name__ == "__main__":
    main()
