"""Running attacks over data, and the stored runs that result. Import torch only in submodules."""
