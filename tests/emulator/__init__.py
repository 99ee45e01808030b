"""An emulated Strix Halo behind HIP. docs/internals/emulator.md says what it shows."""
