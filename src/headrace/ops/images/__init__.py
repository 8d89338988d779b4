"""Image ops: resampling, colour, box selection and file formats."""
