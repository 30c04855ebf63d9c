"""Who runs, for how many tokens, in which blocks. Integers and the standard library only. Internal."""
