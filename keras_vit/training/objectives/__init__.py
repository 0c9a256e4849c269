"""What training minimises: classification losses, distillation and self-supervision."""
