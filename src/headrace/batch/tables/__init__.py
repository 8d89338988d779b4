"""CSV and Parquet, through pyarrow. Import these only once it is known to be there."""
