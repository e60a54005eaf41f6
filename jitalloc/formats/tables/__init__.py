"""Traces and lifetimes as tables: CSV, Parquet and tables in memory."""
