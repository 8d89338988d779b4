"""Read and write TensorFlow's files. Protobuf stays in here."""
