"""What all iterative solvers share: results, limits and stopping rules."""
