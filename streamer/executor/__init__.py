"""Where batches run. The engine core above deals in ids, and holds no device memory.

The `Executor` turns each call into a command. The `Pipeline` passes commands from stage to stage.
A `Worker` carries them out for one stage: a range of layers. One machine has one worker, with all
the layers. `LoadedModel` builds the three from an `OpenModel`: the files and the plan.
"""

from .executor import Executor

__all__ = ["Executor"]
