"""LoRA adapters: slots for them beside each projection, a manager that fills the slots, and merging while loading."""

from pagemill.engine.lora.loading import make_slots
from pagemill.engine.lora.manager import LoraManager
from pagemill.engine.lora.merger import merging
from pagemill.engine.lora.slots import Factors, LoraSlots, SlotStore

__all__ = ["Factors", "LoraManager", "LoraSlots", "SlotStore", "make_slots", "merging"]
