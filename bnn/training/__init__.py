"""Training binary networks. Most modules here import PyTorch."""
