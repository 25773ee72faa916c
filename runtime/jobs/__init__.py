"""Running one model over many files, here or on a Dask cluster."""

from recaffe.runtime.jobs.inputs import ImageSettings, find_files, read_labels
from recaffe.runtime.jobs.job import Job
from recaffe.runtime.jobs.journal import Journal

__all__ = ["ImageSettings", "Job", "Journal", "find_files", "read_labels"]
