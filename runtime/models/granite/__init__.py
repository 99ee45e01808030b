"""IBM's Granite MoE (`granitemoe`), the demo model's architecture."""
