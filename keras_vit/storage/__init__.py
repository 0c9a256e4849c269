"""What is kept on a disk or in a bucket: runs, outputs, the cache, and older formats."""
