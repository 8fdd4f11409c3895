"""Finds, checks and applies custom kernels that make a PyTorch model faster than torch.compile."""
