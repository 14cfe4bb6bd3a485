"""What training returns: policies and reward functions, and how they are saved and loaded."""
