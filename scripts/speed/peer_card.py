"""Print PyTorch's version, and what it knows of its first card, as one JSON object. With --cpu no card is opened."""

import json
import sys
from typing import Any

import torch


def card() -> dict[str, Any]:
    own = torch.cuda.get_device_properties(0)
    lanes = 64 if own.major == 7 or (own.major, own.minor) in ((6, 0), (8, 0)) else 128
    # Older versions of PyTorch do not tell the clock, which is in kHz.
    peak = 2 * lanes * own.multi_processor_count * getattr(own, "clock_rate", 0) * 1e3
    return {"card": own.name, "capability": [own.major, own.minor], "f32_peak": peak or None}


if __name__ == "__main__":
    has_card = "--cpu" not in sys.argv and torch.cuda.is_available()
    print(json.dumps({"version": torch.__version__} | (card() if has_card else {})))
