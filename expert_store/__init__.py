"""Bounded caches over byte ranges on disk. It knows nothing about models.

The words used here:
- A slot is the memory for one expert, and the arena is all the slots.
- A lease pins some slots, so that they are not evicted while a matmul uses them.
- A visit is one layer's use of its routed experts, in one step.
- A sweep is the visit of a long prefill, which uses nearly every expert of the layer.
"""
