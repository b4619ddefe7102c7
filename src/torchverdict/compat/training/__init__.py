"""Private parts of autograd and of distributed training."""
