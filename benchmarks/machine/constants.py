"""What the parts of a Strix Halo cost. They are fixed: change the engine, never these.

A launch's constants are in `runtime/backends/gpu/profiling/cost_model.py`, which `doctor` shares.
"""

HOST_WAIT_SECONDS = 20e-6
GIL_SWITCH_SECONDS = 5e-3  # Python's switch interval: what a busy thread keeps the GIL for

READ_SECONDS = 100e-6
READS_AT_ONCE = 32
DRIVE_BYTES_PER_SECOND = 7e9
READS_PER_SECOND = 600_000

MESSAGE_SECONDS = 50e-6
LINK_BYTES_PER_SECOND = 1.2e9

DRAFTED = 5
ACCEPTANCE_LENGTH = 2.82  # tokens a step when all are verified (vllm-project/vllm#56797)
