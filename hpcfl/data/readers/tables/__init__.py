"""Tables of features: a label column, perhaps client, domain and split columns, and the rest."""

from hpcfl.data.readers.tables.apart import read_files_apart
from hpcfl.data.readers.tables.roles import label_names
from hpcfl.data.readers.tables.table import column_names, read_table

__all__ = ["column_names", "label_names", "read_files_apart", "read_table"]
