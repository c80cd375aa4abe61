"""What only a loop that was written for a plain optimizer needs.

Such a loop touches `parameter.grad` and `optimizer.state`, wraps the model in DDP, and saves with
`state_dict()`. Each of these gives plain PyTorch's result, or a `ZeroError`.
"""
