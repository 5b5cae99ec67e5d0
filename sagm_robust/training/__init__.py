"""Training and hardening with Lightning."""
