"""What is passed to `log` and `configure`, and the device arrays among it."""
