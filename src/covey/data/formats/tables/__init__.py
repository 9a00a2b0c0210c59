"""CSV, JSON Lines and Parquet, with rows in any order and more of them than fit in memory."""
