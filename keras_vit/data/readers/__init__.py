"""Data sets from folders, label files, arrays and TensorFlow Datasets."""
