"""From stored runs to tables, figures and pages. Nothing here imports PyTorch."""

FIGURE_MARKER = "Drawn by rlgc report"
"""The metadata title of a figure file. Only a file with this marker is overwritten."""
