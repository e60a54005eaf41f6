"""Offline planning: an offset for each buffer, given all sizes and lifetimes beforehand."""

from jitalloc.planning.planner import Plan, plan

__all__ = ["Plan", "plan"]
