"""The reader for CSV, Parquet and Excel tables.

`table_reader` loads any table as a `Table`. `sensor_table` converts a table of samples to
`Recording`s, using the column roles that `time_columns` and `column_roles` infer.
"""
