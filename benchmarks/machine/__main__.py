"""Estimates the engine's speed on a Strix Halo, without one: python benchmarks/machine

The real scheduler, store, policy and lowering run on a sparse file of the published shape, against
a device and a drive that only keep time.
docs/internals/machine-model.md says what that can and cannot show.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parents[2] / "tests"))
import gil
from emulator import disguise

LISTED_KERNELS = 40
LEAST_CONTEXT = 32768
# The runs behind docs/measurements.md. Each opens a machine, of which a process can have only one.
PAGE = (
    "--conversations 1 8",
    "--conversations --prompts --turn",
    "--no-draft --conversations 1 8 --prompts",
    "--no-draft --depth 131072 --conversations 1 --prompts 16384",
    "--mirror --conversations 1 8 --prompts 512 16384",
    "--mem-budget 112G --conversations 1 8 --prompts",
    "--dense q6_k --conversations 1 8 --prompts",
    "--dense q5_k --conversations 1 8 --prompts",
    "--tail bounded --conversations --prompts 512 16384",
    "--file iq1m --conversations 1 8 --prompts",
    "--file iq1m --no-draft --conversations 1 --prompts",
    "--file v4-flash --conversations 1 8 --prompts 512 16384",
    "--file v4-flash-q4 --conversations 1 8 --prompts 512 16384",
    "--file v4-pro --conversations 1 8 --prompts 512 16384",
    "--two-machines --conversations 1 8 --prompts 16384 --steps 12",
)


def arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--all", action="store_true", help="every figure of docs/measurements.md, and nothing else")
    add("--prompts", type=int, nargs="*", default=[512, 4096, 16384], metavar="TOKENS")
    add("--conversations", type=int, nargs="*", default=[1, 4, 8], metavar="COUNT")
    add("--steps", type=int, default=64, help="decode steps to time")
    add("--depth", type=int, default=0, help="tokens that each context holds already")
    add("--turn", action="store_true", help="an agent's turn: 1,000 in at a depth of 64K, 300 out")
    add("--busy-thread", action="store_true", help="one conversation beside a busy Python thread")
    add("--file", default="q2", help="a name in files.py, such as q2, iq1m or v4-flash")
    add("--draft", action=argparse.BooleanOptionalAction, default=True, help="the draft model")
    add("--two-machines", action="store_true", help="which hold every expert, and have no draft")
    add("--mirror", action="store_true", help="a copy of the file on a second drive")
    add("--tail", default="exact")
    add("--dense", default="file")
    add("--mem-budget", default="96G")
    add("--context-length", type=int, help="default: 32,768, or as much as the scenarios need")
    add("--kernels", action="store_true", help="also split the device's time by kernel")
    add("--brief", action="store_true", help="one line for each estimate")
    return parser.parse_args()


def show(estimate, args):
    rate = estimate.tokens / estimate.seconds
    bound = estimate.tokens / estimate.bound_seconds
    print(
        f"{estimate.name}: an estimated {rate:,.2f} tokens/s, {rate / bound:.0%} of its bound of "
        f"{bound:,.1f} ({estimate.seconds:.2f} s, {estimate.gigabytes_read:.1f} GB read)"
    )
    if args.brief:
        return
    if steps := estimate.steps:
        print(
            f"  a step: {1e3 * estimate.seconds / steps:.1f} ms, {estimate.tokens / steps:.2f} "
            f"tokens, {estimate.launches / steps:,.0f} launches and copies, "
            f"{estimate.gil_releases / steps:.1f} releases of the GIL"
        )
    if estimate.prefill_seconds:
        print(f"  its prefill: {estimate.prefill_seconds:.2f} s")
    for part, line in estimate.timeline.items():
        print(f"  {part:<6} {estimate.busy_seconds[part]:5.2f} s |{line}|")
    if args.kernels:
        for name, seconds in estimate.kernel_seconds.most_common(LISTED_KERNELS):
            print(f"  {seconds:12.4f} s  {name}")


def run(args, folder):
    import scenarios
    import two_machines
    from machine import Machine

    longest = args.depth + max([*args.prompts, 2048])
    if args.turn:
        longest = max(longest, scenarios.TURN_DEPTH + 2048)
    options = {
        "mem_budget": args.mem_budget,
        "context_length": args.context_length or max(LEAST_CONTEXT, longest + 1024),
        "contexts": max([4, *args.conversations]),
        "tail": args.tail,
        "dense": args.dense,
    }
    drives = 1 + args.mirror
    if args.two_machines:
        machine = Machine(folder, args.file, drives, False, **options | two_machines.OPTIONS)
        for line in two_machines.report(machine, args.conversations, args.steps, args.prompts):
            print(line)
        return
    machine = Machine(folder, args.file, drives, args.draft, **options)
    print(f"{machine.core.plan.slots:,} slots and a wave of {machine.core.plan.wave:,}.")
    depth = max(args.depth, scenarios.OPENING_TOKENS)
    for count in args.conversations:
        show(scenarios.conversations(machine, count, args.steps, depth), args)
    for length in args.prompts:
        show(scenarios.prompt(machine, length, args.depth), args)
    if args.turn:
        show(scenarios.agent_turn(machine), args)
    if args.busy_thread:
        show(scenarios.conversations(machine, 1, args.steps, depth, has_busy_thread=True), args)


def run_all():
    folder = Path(__file__).parent
    subprocess.run([sys.executable, folder / "routing.py"], check=True)
    for flags in PAGE:
        print(f"\n=== python benchmarks/machine {flags}", flush=True)
        subprocess.run([sys.executable, folder, "--brief", *flags.split()], check=True)


def main():
    args = arguments()
    if args.all:
        run_all()
        return
    gil.preload()
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= disguise.environment(Path(folder, "findings"))
        os.environ |= {"EMULATOR_KERNELS": "skip", "XDG_CACHE_HOME": folder}
        disguise.on_import()  # so the engine is imported only now
        run(args, Path(folder))


main()
