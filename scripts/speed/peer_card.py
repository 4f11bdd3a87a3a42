"""Print PyTorch's version, and what it knows of its first card, as one JSON object. With --cpu no card is opened."""

import json
import sys
from typing import Any

import torch


def card() -> dict[str, Any]:
    properties = torch.cuda.get_device_properties(0)
    lanes = 64 if properties.major == 7 or (properties.major, properties.minor) in ((6, 0), (8, 0)) else 128
    # Older versions of PyTorch do not tell the clock, which is in kHz.
    peak = 2 * lanes * properties.multi_processor_count * getattr(properties, "clock_rate", 0) * 1e3
    return {"card": properties.name, "capability": [properties.major, properties.minor], "f32_peak": peak or None}


if __name__ == "__main__":
    has_card = "--cpu" not in sys.argv and torch.cuda.is_available()
    print(json.dumps({"version": torch.__version__} | (card() if has_card else {})))
