"""Files of rows in, one file of rows out, on this machine or on Ray."""
