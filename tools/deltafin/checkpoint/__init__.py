"""What a K3 checkpoint is: its config, its tensors, and where their bytes lie. Nothing here imports torch."""
