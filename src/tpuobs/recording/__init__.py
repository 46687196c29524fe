"""What runs inside the training process. Standard library only."""
