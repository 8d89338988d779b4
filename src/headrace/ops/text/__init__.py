"""The ops of TensorFlow Text. Where its kernels have quirks, so do these."""
