"""Estimates the engine's speed on a Strix Halo, without one: python benchmarks/machine

The real scheduler, store, policy and lowering run on a sparse file of the published shape, against
a device and a drive that only keep time. docs/estimates.md says what that can and cannot show.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parents[2] / "tests"))
from emulator import disguise


def arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--prompts", type=int, nargs="*", default=[512, 4096, 16384], metavar="TOKENS")
    add("--conversations", type=int, nargs="*", default=[1, 4, 8], metavar="COUNT")
    add("--steps", type=int, default=64, help="decode steps to time")
    add("--draft", action="store_true", help="add the draft model, and time its steps of 6 rows")
    add("--drives", type=int, default=1, help="2 gives the file a mirror")
    add("--tail", default="exact")
    add("--dense", default="file")
    add("--mem-budget", default="96G")
    add("--context-length", type=int, default=32768)
    add("--kernels", action="store_true", help="also split the device's time by kernel")
    return parser.parse_args()


def show(estimate, with_kernels):
    rate = estimate.tokens / estimate.seconds
    bound = estimate.tokens / estimate.bound_seconds
    each_step = (
        f", {1e3 * estimate.seconds / estimate.steps:.1f} ms a step" if estimate.steps else ""
    )
    print(
        f"\n{estimate.name}: an estimated {rate:,.1f} tokens/s, {rate / bound:.0%} of its bound of "
        f"{bound:,.1f} ({estimate.seconds:.2f} s{each_step}, {estimate.gigabytes_read:.1f} GB read)"
    )
    for part, line in estimate.timeline.items():
        print(f"  {part:<6} {estimate.busy_seconds[part]:5.2f} s |{line}|")
    if with_kernels:
        kernels = estimate.kernel_seconds.items()
        print("  " + ", ".join(f"{name} {seconds:.3f}" for name, seconds in kernels))
    sys.stdout.flush()


def estimates(args, folder):
    import scenarios
    from machine import Machine

    machine = Machine(
        folder,
        args.drives,
        args.draft,
        mem_budget=args.mem_budget,
        context_length=args.context_length,
        contexts=max([4, *args.conversations]),
        tail=args.tail,
        dense=args.dense,
    )
    plan = machine.core.plan
    print(f"{plan.slots:,} slots and a wave of {plan.wave:,}. All figures are estimates.")
    for count in args.conversations:
        yield scenarios.conversations(machine, count, args.steps)
    if args.draft:
        yield scenarios.conversations(machine, 1, args.steps, drafting=True)
    for length in args.prompts:
        yield scenarios.prompt(machine, length)


def main():
    args = arguments()
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= disguise.environment(Path(folder, "findings"))
        os.environ |= {"EMULATOR_KERNELS": "skip", "XDG_CACHE_HOME": folder}
        disguise.on_import()
        for estimate in estimates(args, Path(folder)):
            show(estimate, args.kernels)


main()
