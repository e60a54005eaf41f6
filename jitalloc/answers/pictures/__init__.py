"""The plots and the HTML report."""
