"""Traces and lifetimes in CSV and Parquet files."""
