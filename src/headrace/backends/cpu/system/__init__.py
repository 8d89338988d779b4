"""The run-time library: functions in the routine subset that use raw memory and the C library.

Nothing checks their addresses, so ops may not import them. `routines/system.py` translates them.
"""
