"""mbridge, which converts between Hugging Face's weights and Megatron's."""

from rankpulse.agent.frameworks.hooks import Hook

_BRIDGE = "mbridge.core.bridge"
HOOKS = (
    Hook(_BRIDGE, "Bridge.save_weights", phase="checkpoint save"),
    Hook(_BRIDGE, "Bridge.load_weights", phase="checkpoint load"),
    Hook(_BRIDGE, "Bridge.export_weights", phase="weight export"),
)
