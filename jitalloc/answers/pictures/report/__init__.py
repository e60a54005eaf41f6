"""The HTML report: its data, its page and its scripts."""
