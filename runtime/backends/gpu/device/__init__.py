"""Everything that talks to the GPU's driver: launches, graphs, copies and memory."""
