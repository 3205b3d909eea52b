"""What the models are asked to compute."""
