"""What every package needs: argument checks, progress, threads and text tables."""
