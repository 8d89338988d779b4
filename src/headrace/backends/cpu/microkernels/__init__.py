"""The matrix multiplication kernel: its tiles, inner loop and epilogues."""
