"""LoRA adapters: slots for them beside each projection, and a manager that decides which adapters are in the slots."""

from pagemill.engine.lora.loading import make_slots
from pagemill.engine.lora.manager import Adapters
from pagemill.engine.lora.slots import Bank, Factors, SlotStore

__all__ = ["Adapters", "Bank", "Factors", "SlotStore", "make_slots"]
