"""LoRA adapters: slots for them beside each projection, and a manager that decides which adapters are in the slots."""

from pagemill.engine.lora.loading import make_slots
from pagemill.engine.lora.manager import LoraManager
from pagemill.engine.lora.slots import Factors, LoraSlots, SlotStore

__all__ = ["Factors", "LoraManager", "LoraSlots", "SlotStore", "make_slots"]
