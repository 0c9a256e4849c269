"""The file types that hold tensors. `any_file` tells them apart."""
