"""Cached steps: the store, the code digest, plug-ins and their execution on Prefect or Dask."""
