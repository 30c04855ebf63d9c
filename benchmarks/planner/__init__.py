"""The planner behind `pagemill plan`: predicts memory and speed on a device from a config.json alone."""
