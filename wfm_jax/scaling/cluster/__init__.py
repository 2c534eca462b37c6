"""Clusters: capacity estimates, multi-host initialization, Kubernetes JobSets and Slurm jobs."""
