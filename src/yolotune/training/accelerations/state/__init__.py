"""What the accelerations share: the model's tensors, gradients at fixed addresses, and copies to go back to."""
