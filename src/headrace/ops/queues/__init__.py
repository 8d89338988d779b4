"""The queues of `tf.queue`, which last between calls and pass elements between threads."""
