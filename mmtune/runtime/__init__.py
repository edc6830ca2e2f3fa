"""What runs inside a user's program. It needs numpy and ttnn only, and torch when given torch tensors."""
