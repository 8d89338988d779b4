"""Ops for speech models: WAV files, features and CTC."""
