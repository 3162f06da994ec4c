"""State that the accelerations share: the model's tensors, gradients at fixed addresses, and snapshots."""
