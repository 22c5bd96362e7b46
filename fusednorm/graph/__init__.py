"""Recognises norms by what a forward computes: record it, match the graph, and run the rewritten graph."""
