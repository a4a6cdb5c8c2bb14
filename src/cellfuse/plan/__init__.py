"""Schedules as plain data: phases and barriers for any emitter, and the CPU cost model."""
