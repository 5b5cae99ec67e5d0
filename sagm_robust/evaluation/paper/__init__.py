"""The SAGM paper's experiments, run again on the models at hand."""
