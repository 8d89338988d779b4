"""`headrace run --batch`: scores files of rows, on this machine or on Ray."""
