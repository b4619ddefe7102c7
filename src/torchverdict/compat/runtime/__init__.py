"""Private parts of torch that eager mode uses: tensors, the dispatcher, devices and settings."""
