"""Resumable processing of directory trees, in local processes or on a Dask cluster."""
