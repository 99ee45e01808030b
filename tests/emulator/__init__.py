"""An emulated Strix Halo behind HIP. docs/emulator.md says what it shows and how it is laid out."""
