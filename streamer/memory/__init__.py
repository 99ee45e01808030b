"""The memory plan, and the host that it must fit.

A slot is room for one routed expert in the expert cache. A wave is the prompt tokens that go
through a layer together in prefill. `parts` counts what a plan holds beside its slots, `tiers`
chooses the sizes for a budget, and `plan` fits the result to the limits that `host` finds.
"""
