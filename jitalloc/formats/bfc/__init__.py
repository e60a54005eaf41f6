"""The log and the dump of TensorFlow's and XLA's BFC allocator."""
