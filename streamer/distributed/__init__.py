"""One model on several machines. Each rank runs some layers, and talks to its two neighbours.

A batch goes down the ranks through the early layers, and comes back up through the late ones:

    rank 0    stage 0 ─┐               ┌─ stage 4: the last layers, logits and the draft
    rank 1             └─ stage 1 ─┐ ┌─ stage 3
    rank 2                       stage 2
"""
