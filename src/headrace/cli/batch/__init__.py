"""`headrace run --batch`: files of rows in, one file of rows out."""
