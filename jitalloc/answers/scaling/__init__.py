"""Predicts a job at another batch size or sequence length, and finds the largest that fits."""
