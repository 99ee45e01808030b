"""Python imports this as it starts, if it is on PYTHONPATH. That is how children are emulated."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from emulator import disguise

del sys.path[0]
disguise.on_import()
