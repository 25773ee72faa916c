"""Running one model over many files, here or on a Dask cluster."""

from recaffe.runtime.jobs.inputs import ImageSettings, find_files
from recaffe.runtime.jobs.job import Job
from recaffe.runtime.jobs.journal import Journal
from recaffe.runtime.jobs.labels import read_labels

__all__ = ["ImageSettings", "Job", "Journal", "find_files", "read_labels"]
