"""What every attack stands on: threat, goal, oracle and result."""
