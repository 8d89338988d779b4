"""The layers of neural networks: convolution, pooling, normalisation and recurrent cells."""
