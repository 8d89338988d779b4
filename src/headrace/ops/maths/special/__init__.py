"""Special functions. Their series and quadratures are worked out from the definitions."""
