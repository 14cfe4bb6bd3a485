"""How weights, gradients and optimiser state are laid out over the processes. Read `replicated` first."""
