"""Files, tables and images, as rows indexed by device and window."""
