"""Watch a multi-rank training job. Every call here is optional, and does nothing with no server."""

from rankpulse.agent.public import phase, start, step

__all__ = ["phase", "start", "step"]
__version__ = "0.1.0"
