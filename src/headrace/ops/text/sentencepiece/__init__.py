"""SentencePiece, as in the release 0.1.96 that TensorFlow Text is built with.

Later releases of the library decode and count offsets differently, so it only draws samples and
ranks alternatives. All else is routines.
"""
