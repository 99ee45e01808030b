"""The forward pass as data: buffers, operations and batches, with no memory behind them."""
