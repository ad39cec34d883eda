"""What goes into a script that PyTorch alone can run."""
