"""Swap schedules and their simulation. Nothing here touches a file or real memory."""
