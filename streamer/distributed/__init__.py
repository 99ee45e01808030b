"""Pipeline parallelism: which machine (rank) runs which layers, and how ranks talk.

A stage is a range of layers. A batch goes down the ranks through the early layers, and comes back
up through the late ones, so a rank talks only to its two neighbours:

    rank 0    stage 0 ─┐               ┌─ stage 4: the last layers, logits and the draft
    rank 1             └─ stage 1 ─┐ ┌─ stage 3
    rank 2                       stage 2

`executor/` runs the stages. One machine is the case of one rank with one stage.
"""
