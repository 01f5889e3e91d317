"""Run commands on shared GPU nodes: only your GPUs, nothing left behind, a true verdict.

The command line is the public interface. Every module below this one is internal.
"""

__version__ = "0.1.0"
__all__ = ["__version__"]
