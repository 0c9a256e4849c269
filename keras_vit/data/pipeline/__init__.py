"""A data set as batches, made on threads or in worker processes."""
