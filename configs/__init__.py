"""Hydra configs of fusednorm-train and fusednorm-bench."""
