"""Where checkpoints come from: the catalogue, addresses and the Hugging Face Hub."""
